"""`Encoder`: training and embedding as a scikit-learn transformer, for pipelines and searches."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, real
from tf_equivariant.data.in_memory import as_settings, listed_paths
from tf_equivariant.exports.model import Model, loaded
from tf_equivariant.features.embedding import embed
from tf_equivariant.recipes import find_recipe
from tf_equivariant.training.train import train


class Encoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer from images to features [N, D].

    X is an array of images, [N, H, W] or [N, H, W, C]; a list of image files of any sizes; or a
    finite `tf.data.Dataset`. Once fitted, it has a `model_`, which a pickle includes.

    Args:
        model: A model, or what `load` takes, to use as it is. Without one, `fit` trains.
        method: The trainer. Only "supervised" is given `y`.
        settings: As `train` takes them, such as `minutes=1`. Each is a parameter to search over.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant import Encoder
        >>> images = np.zeros((4, 12, 16, 3), np.uint8)
        >>> len(Encoder("exported_models/aetv2").fit_transform(images))
        4
    """

    def __init__(
        self, model: Model | PathLike | None = None, method: str = "aetv2", **settings: Any
    ) -> None:
        self.model, self.method, self._settings = model, method, settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"model": self.model, "method": self.method, **self._settings}

    def set_params(self, **params: Any) -> Self:
        own = self.get_params() | params
        self.model, self.method, self._settings = own.pop("model"), own.pop("method"), own
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.model is not None and self._settings:
            raise UserError(
                f"a given model is not trained, so it takes no {min(self._settings)}; "
                "leave out either that setting or the model"
            )
        self.model_ = self._train(X, y) if self.model is None else loaded(self.model)
        blank = np.zeros((1, *self.model_.manifest.image.shape), np.uint8)
        self._n_features_out = self.model_.encode_prepared(blank).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if files := _files(X):
            return self.model_.encode(files)
        # An array is read as `fit` reads it, which also accepts floats and channels first.
        with TemporaryDirectory() as folder:
            return embed(self.model_, **as_settings(X, Path(folder)))["features"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _train(self, X: Any, y: Any) -> Model:
        recipe = find_recipe(self.method)
        labels = y if recipe.model_class().uses_labels else None
        with TemporaryDirectory() as name:
            folder = Path(name)
            if files := _files(X):
                # A bootstrap sample names some files twice, and a run takes each once.
                rows = list({real(file): row for row, file in enumerate(files)}.values())
                X = [files[row] for row in rows]
                labels = None if labels is None else np.asarray(labels)[rows]
            folders = {"run_dir": folder / "run", "export_dir": folder / "export"}
            model = train(X, self.method, **{"labels": labels, **folders, **self._settings})
            if model is None:
                raise UserError("an Encoder trains on one machine; use `train` on several")
            # This folder is about to be deleted, and a copy gets a folder of its own.
            return copy.copy(model)


def _files(X: Any) -> list[str]:
    """Returns X's items if they are paths, and otherwise none."""
    if isinstance(X, str | Path):
        raise UserError("X needs a row for each image: give an array, or a list of files")
    return listed_paths(X)
