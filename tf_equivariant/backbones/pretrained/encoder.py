"""What pretrained encoders share: their preprocessing, and their frozen weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.backbone import Backbone

Arrays = Mapping[str, np.ndarray]
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225), "size": 224}


class Pretrained(Backbone):
    """Takes images [N, H, W, C] in 0–255, of any size and channels. It computes in float32.

    A subclass writes `fold` and `encode`.

    Args:
        config: The model's `config.json`.
        preprocessing: Its `preprocessor_config.json`. What that leaves out is ImageNet's.
        stored: Its weights, by their names in `model.safetensors`.
        size: The (height, width) that images are stretched to; by default its own.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        preprocessing: Mapping[str, Any],
        stored: Arrays,
        size: tuple[int, int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        known: dict[str, Any] = {**_IMAGENET, **preprocessing}
        side = known.get("crop_size", known["size"])
        side = min(side.values()) if isinstance(side, dict) else side
        self.size = size or (side, side)
        self.mean, self.deviation = (
            255 * np.array(known[key], np.float32) for key in ("image_mean", "image_std")
        )
        folded = self.fold(config, {name: each.astype(np.float32) for name, each in stored.items()})
        self.check_size(*self.size)
        self.frozen = {}
        for name, values in folded.items():
            self.frozen[name] = self.add_weight(values.shape, "zeros", trainable=False, name=name)
            self.frozen[name].assign(values)
        self.built = True

    def fold(self, config: Mapping[str, Any], stored: Arrays) -> dict[str, np.ndarray]:
        """Returns the weights that `encode` uses, with every constant scale multiplied in."""
        raise NotImplementedError

    def encode(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        """Takes standardised RGB [N, *size, 3] to each block's map, and then "features" [N, D]."""
        raise NotImplementedError

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        levels = tf.cast(images, tf.float32)
        if levels.shape[-1] != 3:
            levels = tf.tensordot(levels, as_colours(levels.shape[-1]), 1)
        if levels.shape[1:3] != self.size:
            stretched = tf.image.resize(levels, self.size, "bicubic", antialias=True)
            levels = tf.clip_by_value(stretched, 0, 255)
        return self.encode((levels - self.mean) / self.deviation)


def as_colours(channels: int) -> np.ndarray:
    """Returns [channels, 3]: red, green and blue are the means of each third of the channels."""
    thirds = np.kron(np.eye(channels), np.ones(3)).reshape(channels, 3, channels).mean(2)
    return thirds.astype(np.float32)
