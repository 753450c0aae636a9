"""Frozen pretrained encoders, read from checkpoints of Hugging Face's `transformers`.

Use `load_pretrained`. Each architecture is a subclass of `Pretrained`, in a module of its own.
"""

import json
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tf_equivariant.backbones.base import Backbone
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hub import ARCHITECTURES, CONFIG, PREPROCESSING, fetch, weight_files
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.storage import read_json
from tf_equivariant.geometry.warping import resize_by_products

Arrays = Mapping[str, np.ndarray]
# These are what `transformers` assumes where a `preprocessor_config.json` is silent.
_DEFAULT_PREPROCESSING = {
    "size": 224,
    "do_center_crop": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}

logger = logging.getLogger(__name__)


class Pretrained(Backbone):
    """A frozen float32 encoder of images [N, H, W, C] in 0–255, of any size and channels.

    A subclass writes `configure`, `convert_weights` and `encode`.

    Args:
        config: The checkpoint's `config.json`.
        preprocessing: Its `preprocessor_config.json`.
        size: As in `load_pretrained`.
        revision: The hub's commit, which an export records.
        shapes: Those of the weights, by name. Without them, `take_weights` must follow.
        tunable: Whether the weights can be trained.
    """

    has_tokens: ClassVar[bool] = False  # whether it is a transformer, and so can merge them

    def __init__(
        self,
        config: Mapping[str, Any],
        preprocessing: Mapping[str, Any],
        size: Sequence[int] | None = None,
        revision: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        tunable: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        stated = {key: value for key, value in preprocessing.items() if value is not None}
        preprocessing = _DEFAULT_PREPROCESSING | stated
        height, width = size or [_input_side(preprocessing)] * 2
        self.size = height, width
        self.mean, self.deviation = _normalisation(preprocessing)
        self.revision, self.tunable = revision, tunable
        # A classifier's thousand class names play no part.
        config = {key: value for key, value in config.items() if "label" not in key}
        self._files = json.dumps({"config": config, "preprocessing": preprocessing})
        self.configure(config)
        self.check_size(*self.size)
        self.frozen: dict[str, keras.Variable] = {}
        if shapes:
            self._add_weights(shapes)

    def take_weights(self, stored: Arrays) -> None:
        """Makes the weights from a checkpoint's, which are given by name."""
        folded = self.convert_weights({k: each.astype(np.float32) for k, each in stored.items()})
        self._add_weights({name: values.shape for name, values in folded.items()})
        for name, values in folded.items():
            self.frozen[name].assign(values)

    def _add_weights(self, shapes: Mapping[str, Sequence[int]]) -> None:
        for name, shape in shapes.items():
            self.frozen[name] = self.add_weight(shape, "zeros", trainable=self.tunable, name=name)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            **json.loads(self._files),
            "size": list(self.size),
            "revision": self.revision,
            "shapes": {name: list(weight.shape) for name, weight in self.frozen.items()},
            "tunable": self.tunable,
        }

    def configure(self, config: Mapping[str, Any]) -> None:
        """Sets the architecture."""
        raise NotImplementedError

    def convert_weights(self, stored: Arrays) -> dict[str, np.ndarray]:
        """Returns the weights that `encode` uses, with normalisations and scales folded in."""
        raise NotImplementedError

    def encode(self, pixels: tf.Tensor, foreground: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Maps standardised RGB [N, *size, 3] to each block's map, and then "features" [N, D].

        A transformer merges the tokens that lie outside any `foreground`, which is a bool mask
        [N, H, W] of any static size.
        """
        raise NotImplementedError

    def call(
        self, images: tf.Tensor, training: bool = False, foreground: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        pixels = as_rgb(images)
        if pixels.shape[1:3] != self.size:
            pixels = tf.clip_by_value(resize_by_products(pixels, self.size, "bicubic"), 0, 255)
        return self.encode((pixels - self.mean) / self.deviation, foreground)


def _input_side(preprocessing: Mapping[str, Any]) -> int:
    """Returns the side, in pixels, of the images that the model was given."""
    size = preprocessing["size"]
    if preprocessing["do_center_crop"]:
        size = preprocessing.get("crop_size", size)
    sides = size.values() if isinstance(size, dict) else np.ravel(size)
    return int(min(side for side in sides if side))


def _normalisation(preprocessing: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each channel's mean and standard deviation, in intensities of 0–255."""
    unit = 1 / preprocessing["rescale_factor"] if preprocessing["do_rescale"] else 1
    mean, deviation = preprocessing["image_mean"], preprocessing["image_std"]
    if not preprocessing["do_normalize"]:
        mean, deviation = 0, 1
    return unit * np.array(mean, np.float32), unit * np.array(deviation, np.float32)


def as_rgb(images: tf.Tensor) -> tf.Tensor:
    """Returns float32 [..., 3]: red, green and blue are the means of each third of the channels."""
    pixels, channels = tf.cast(images, tf.float32), images.shape[-1]
    if channels == 3:
        return pixels
    thirds = np.kron(np.eye(channels), np.ones(3)).reshape(channels, 3, channels).mean(2)
    return tf.tensordot(pixels, thirds.astype(np.float32), 1)


def rebuild_pretrained(config: Mapping[str, Any]) -> Pretrained:
    """Returns the encoder whose `get_config` this is, with weights of 0."""
    return pkgutil.resolve_name(ARCHITECTURES[config["name"]])(**config)


def load_pretrained(name: PathLike, size: tuple[int, int] | None = None) -> Pretrained:
    """Returns a frozen backbone, whose last output is "features" [N, D].

    Args:
        name: A DINOv2 or a ResNet on the Hugging Face hub, such as "facebook/dinov2-small", with
            an optional "@REVISION"; or a folder that holds its `config.json` and safetensors.
        size: The (height, width) that images are stretched to; by default the encoder's own.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.backbones import load_pretrained
        >>> encoder = load_pretrained("facebook/dinov2-small")  # doctest: +SKIP
        >>> encoder(np.zeros((1, 224, 224, 3)))["features"].shape  # doctest: +SKIP
        TensorShape([1, 384])
    """
    folder, revision = fetch(name)
    config, preprocessing = read_json(folder / CONFIG), {}
    stored: dict[str, np.ndarray] = {}
    if (folder / PREPROCESSING).exists():
        preprocessing = read_json(folder / PREPROCESSING)
    else:
        logger.warning("%s has no %s, so it gets ImageNet's normalisation", name, PREPROCESSING)
    kind = config["model_type"]
    for file in weight_files(folder):
        try:
            # A model that was saved with a classifier prefixes every name with its architecture.
            stored |= {k.removeprefix(f"{kind}."): v for k, v in load_file(file).items()}
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}); delete it and fetch it again") from error
    architecture = pkgutil.resolve_name(ARCHITECTURES[kind])
    try:
        encoder = architecture(config, preprocessing, size, revision, name=kind)
        encoder.take_weights(stored)
    except KeyError as error:
        raise UserError(f"{name} lacks {error}, so it is not a complete {kind}") from error
    return encoder
