"""ResNet (He et al., 2016) for inference, with batch normalisation folded into its convolutions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained import Arrays, Pretrained

_EPSILON = 1e-5  # PyTorch's default for batch normalisation


class ResNet(Pretrained):
    """`block1` to `block4` are the four stages, and "features" is the last one's global average."""

    def configure(self, config: Mapping[str, Any]) -> None:
        self.depths = tuple(config["depths"])
        self.first_stride = 2 if config.get("downsample_in_first_stage") else 1
        bottleneck = config["layer_type"] == "bottleneck"
        self.convolutions = 3 if bottleneck else 2
        self.strided = int(bottleneck and not config.get("downsample_in_bottleneck"))

    def convert_weights(self, stored: Arrays) -> dict[str, np.ndarray]:
        prefixes = {"stem": "embedder.embedder"}
        for stage, depth in enumerate(self.depths):
            for unit in range(depth):
                own, theirs = f"{stage}_{unit}", f"encoder.stages.{stage}.layers.{unit}"
                prefixes |= {f"{own}_{n}": f"{theirs}.layer.{n}" for n in range(self.convolutions)}
                if f"{theirs}.shortcut.convolution.weight" in stored:
                    prefixes[f"{own}_shortcut"] = f"{theirs}.shortcut"
        weights = {}
        for name, prefix in prefixes.items():
            gain, offset, mean, variance = (
                stored[f"{prefix}.normalization.{each}"]
                for each in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain / np.sqrt(variance + _EPSILON)
            weights[name] = stored[f"{prefix}.convolution.weight"].transpose(2, 3, 1, 0) * gain
            weights[f"{name}_bias"] = offset - mean * gain
        return weights

    def encode(self, pixels: tf.Tensor, foreground: tf.Tensor | None) -> dict[str, tf.Tensor]:
        x, maps = tf.nn.relu(self._convolve("stem", pixels, 2)), {}
        x = tf.nn.max_pool2d(tf.pad(x, _padding(1)), 3, 2, "VALID")
        for stage, depth in enumerate(self.depths):
            stride = 2 if stage else self.first_stride
            for unit in range(depth):
                x = self._residual_unit(f"{stage}_{unit}", x, 1 if unit else stride)
            maps[f"block{stage + 1}"] = x
        return {**maps, "features": tf.reduce_mean(x, [1, 2])}

    def _residual_unit(self, name: str, x: tf.Tensor, stride: int) -> tf.Tensor:
        shortcut = f"{name}_shortcut"
        skipped = self._convolve(shortcut, x, stride) if shortcut in self.frozen else x
        for number in range(self.convolutions):
            x = tf.nn.relu(x) if number else x
            x = self._convolve(f"{name}_{number}", x, stride if number == self.strided else 1)
        return tf.nn.relu(x + skipped)

    def _convolve(self, name: str, x: tf.Tensor, stride: int) -> tf.Tensor:
        kernel = self.frozen[name]
        # With a stride, "SAME" would pad one side only.
        padding = "SAME" if stride == 1 else _padding(kernel.shape[0] // 2)
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, padding), self.frozen[f"{name}_bias"])


def _padding(width: int) -> list[list[int]]:
    return [[0, 0], [width, width], [width, width], [0, 0]]
