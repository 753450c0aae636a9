"""Frozen pretrained encoders, read from checkpoints of Hugging Face's `transformers`.

Use `load_pretrained`. Each architecture is a subclass of `Pretrained`, in a module of its own.
"""

import logging
import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tf_equivariant.backbones.base import Backbone
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hub import ARCHITECTURES, CONFIG, PREPROCESSING, fetch, weight_files
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.storage import read_json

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

    A subclass writes `convert_weights` and `encode`. `config` and `preprocessing` are the
    checkpoint's JSON files, and `stored` is its weights by name. `size` is as in `load_pretrained`,
    and `revision` is the hub's commit, which an export records.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        preprocessing: Mapping[str, Any],
        stored: Arrays,
        size: tuple[int, int] | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        stated = {key: value for key, value in preprocessing.items() if value is not None}
        preprocessing = _DEFAULT_PREPROCESSING | stated
        self.size = size or (_input_side(preprocessing), _input_side(preprocessing))
        self.mean, self.deviation = _normalisation(preprocessing)
        self.revision = revision
        folded = self.convert_weights(
            config, {name: each.astype(np.float32) for name, each in stored.items()}
        )
        self.check_size(*self.size)
        self.frozen = {}
        for name, values in folded.items():
            self.frozen[name] = self.add_weight(values.shape, "zeros", trainable=False, name=name)
            self.frozen[name].assign(values)
        self.built = True

    def convert_weights(self, config: Mapping[str, Any], stored: Arrays) -> dict[str, np.ndarray]:
        """Sets the architecture from `config`, and returns the weights that `encode` uses.

        Normalisations and scales are folded into them.
        """
        raise NotImplementedError

    def encode(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        """Maps standardised RGB [N, *size, 3] to each block's map, and then "features" [N, D]."""
        raise NotImplementedError

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        pixels = tf.cast(images, tf.float32)
        if pixels.shape[-1] != 3:
            pixels = tf.tensordot(pixels, _to_rgb(pixels.shape[-1]), 1)
        if pixels.shape[1:3] != self.size:
            stretched = tf.image.resize(pixels, self.size, "bicubic", antialias=True)
            pixels = tf.clip_by_value(stretched, 0, 255)
        return self.encode((pixels - self.mean) / self.deviation)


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


def _to_rgb(channels: int) -> np.ndarray:
    """Returns [channels, 3]: red, green and blue are the means of each third of the channels."""
    thirds = np.kron(np.eye(channels), np.ones(3)).reshape(channels, 3, channels).mean(2)
    return thirds.astype(np.float32)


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
        return architecture(config, preprocessing, stored, size, revision, name=kind)
    except KeyError as error:
        raise UserError(f"{name} lacks {error}, so it is not a complete {kind}") from error
