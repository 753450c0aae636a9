"""ResNet (He et al., 2016). Its features are the last map's mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained.encoder import Arrays, Pretrained

_EPSILON = 1e-5


class ResNet(Pretrained):
    """`block1` to `block4` are its stages."""

    def fold(self, config: Mapping[str, Any], stored: Arrays) -> dict[str, np.ndarray]:
        self.depths = tuple(config["depths"])
        self.first_stride = 2 if config.get("downsample_in_first_stage") else 1
        bottleneck = config["layer_type"] == "bottleneck"
        self.convolutions = 3 if bottleneck else 2
        self.strided = int(bottleneck and not config.get("downsample_in_bottleneck"))

        places = {"stem": "embedder.embedder"}
        for stage, depth in enumerate(self.depths):
            for unit in range(depth):
                own, theirs = f"{stage}_{unit}", f"encoder.stages.{stage}.layers.{unit}"
                places |= {f"{own}_{n}": f"{theirs}.layer.{n}" for n in range(self.convolutions)}
                if f"{theirs}.shortcut.convolution.weight" in stored:
                    places[f"{own}_shortcut"] = f"{theirs}.shortcut"
        found = {}
        for name, place in places.items():
            gain, offset, mean, variance = (
                stored[f"{place}.normalization.{each}"]
                for each in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain / np.sqrt(variance + _EPSILON)
            found[name] = stored[f"{place}.convolution.weight"].transpose(2, 3, 1, 0) * gain
            found[f"{name}_bias"] = offset - mean * gain
        return found

    def encode(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        x, maps = tf.nn.relu(self._convolved("stem", pixels, 2)), {}
        x = tf.nn.max_pool2d(tf.pad(x, _borders(1)), 3, 2, "VALID")
        for stage, depth in enumerate(self.depths):
            for unit in range(depth):
                x = self._unit(
                    f"{stage}_{unit}", x, 1 if unit else 2 if stage else self.first_stride
                )
            maps[f"block{stage + 1}"] = x
        return {**maps, "features": tf.reduce_mean(x, [1, 2])}

    def _unit(self, name: str, x: tf.Tensor, stride: int) -> tf.Tensor:
        shortcut = f"{name}_shortcut"
        skipped = self._convolved(shortcut, x, stride) if shortcut in self.frozen else x
        for number in range(self.convolutions):
            x = tf.nn.relu(x) if number else x
            x = self._convolved(f"{name}_{number}", x, stride if number == self.strided else 1)
        return tf.nn.relu(x + skipped)

    def _convolved(self, name: str, x: tf.Tensor, stride: int) -> tf.Tensor:
        kernel = self.frozen[name]
        # With a stride, "SAME" would pad one side only.
        padding = "SAME" if stride == 1 else _borders(kernel.shape[0] // 2)
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, padding), self.frozen[f"{name}_bias"])


def _borders(width: int) -> list[list[int]]:
    return [[0, 0], [width, width], [width, width], [0, 0]]
