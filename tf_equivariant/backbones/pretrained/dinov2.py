"""DINOv2 (Oquab et al., 2023): a vision transformer. Its features are the class token."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained.encoder import Arrays, Pretrained


class DINOv2(Pretrained):
    """`block1` to `block4` are the patches' tokens after each quarter of the layers."""

    def fold(self, config: Mapping[str, Any], stored: Arrays) -> dict[str, np.ndarray]:
        self.least_side = self.patch = config["patch_size"]
        self.depth, self.heads = config["num_hidden_layers"], config["num_attention_heads"]
        self.epsilon, self.gated = config["layer_norm_eps"], config.get("use_swiglu_ffn", False)
        self.grid = self.size[0] // self.patch, self.size[1] // self.patch

        places, stem = stored["embeddings.position_embeddings"][0], "embeddings.patch_embeddings"
        side, width = round((len(places) - 1) ** 0.5), places.shape[1]
        rows, columns = (_bicubic(side, count) for count in self.grid)
        table = np.einsum(
            "ya,xb,abc->yxc", rows, columns, places[1:].reshape(side, side, -1), optimize=True
        )
        found = {
            "patches": stored[f"{stem}.projection.weight"].transpose(2, 3, 1, 0).reshape(-1, width),
            "places": table + stored[f"{stem}.projection.bias"],
            "class": stored["embeddings.cls_token"][0] + places[:1],
            "gain": stored["layernorm.weight"],
            "offset": stored["layernorm.bias"],
        }
        inner, outer = ("weights_in", "weights_out") if self.gated else ("fc1", "fc2")
        for number in range(self.depth):
            start = f"encoder.layer.{number}."
            own = {k.removeprefix(start): v for k, v in stored.items() if k.startswith(start)}
            parts = {
                name: _after_norm(own, "norm1", f"attention.attention.{name}")
                for name in ("query", "key", "value")
            }
            parts["query"] = parts["query"] * (width / self.heads) ** -0.5
            parts["mix"] = _affine(own, "attention.output.dense") * own["layer_scale1.lambda1"]
            parts["inner"] = _after_norm(own, "norm2", f"mlp.{inner}")
            parts["outer"] = _affine(own, f"mlp.{outer}") * own["layer_scale2.lambda1"]
            for name, affine in parts.items():
                found |= {f"{name}{number}": affine[:-1], f"{name}{number}_bias": affine[-1]}
        return found

    def encode(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        frozen, maps = self.frozen, {}
        (rows, columns), (inputs, width) = self.grid, frozen["patches"].shape
        # A product, since a convolution may be slow on one image: see `hardware`.
        cut = tf.nn.space_to_depth(
            pixels[:, : rows * self.patch, : columns * self.patch], self.patch
        )
        patches = tf.reshape(cut, [-1, inputs]) @ frozen["patches"].value
        patches, count = (
            tf.reshape(patches, [-1, rows, columns, width]) + frozen["places"],
            rows * columns,
        )
        first = tf.tile(frozen["class"].value[None], [tf.shape(pixels)[0], 1, 1])
        tokens = tf.concat([first, tf.reshape(patches, [-1, count, width])], 1)
        ends = {-(-quarter * self.depth // 4): f"block{quarter}" for quarter in range(1, 5)}
        for number in range(self.depth):
            before, tokens = tokens, self._layer(number, tokens, tokens.shape[1])
            if name := ends.get(number + 1):
                maps[name] = tf.reshape(tokens[:, 1:], [-1, *self.grid, width])
        # Apart from the maps, so that a graph that wants the features alone skips most of a layer.
        token = self._layer(self.depth - 1, before, 1)[:, 0]
        return {**maps, "features": self._normalised(token) * frozen["gain"] + frozen["offset"]}

    def _layer(self, number: int, tokens: tf.Tensor, wanted: int) -> tf.Tensor:
        """Takes [N, T, D] to the first `wanted` tokens' next values."""
        _, count, width = tokens.shape

        def dense(name: str, rows: tf.Tensor, share: float = 1) -> tf.Tensor:
            kernel, bias = self.frozen[f"{name}{number}"], self.frozen[f"{name}{number}_bias"]
            product = tf.reshape(rows, [-1, rows.shape[-1]]) @ kernel.value
            # Reshaped first, or oneDNN would fuse the bias and the GELU in: that is a fifth slower.
            product = tf.reshape(product, [-1, rows.shape[1], kernel.shape[1]])
            return (product if share == 1 else product * share) + bias.value

        def by_head(name: str, rows: tf.Tensor) -> tf.Tensor:
            shape = [-1, rows.shape[1], self.heads, width // self.heads]
            return tf.transpose(tf.reshape(dense(name, rows), shape), [0, 2, 1, 3])

        asking = seen = self._normalised(tokens)
        if wanted < count:
            asking, tokens = seen[:, :wanted], tokens[:, :wanted]
        scores = tf.matmul(by_head("query", asking), by_head("key", seen), transpose_b=True)
        answers = tf.transpose(tf.nn.softmax(scores) @ by_head("value", seen), [0, 2, 1, 3])
        tokens += dense("mix", tf.reshape(answers, [-1, wanted, width]))
        hidden = dense("inner", self._normalised(tokens))
        if self.gated:
            gate, values = tf.split(hidden, 2, 2)
            return tokens + dense("outer", tf.nn.silu(gate) * values)
        # GELU, with its half left until there are fewer values.
        return tokens + dense("outer", hidden * tf.math.erf(hidden * 0.5**0.5) + hidden, 0.5)

    def _normalised(self, tokens: tf.Tensor) -> tf.Tensor:
        centred = tokens - tf.reduce_mean(tokens, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + self.epsilon)


def _affine(stored: Arrays, name: str) -> np.ndarray:
    """Returns a linear layer as [inputs + 1, outputs], with the bias as the last row."""
    kernel = stored[f"{name}.weight"].T
    return np.vstack([kernel, stored.get(f"{name}.bias", 0 * kernel[0])])


def _after_norm(stored: Arrays, norm: str, name: str) -> np.ndarray:
    """`_affine`, with the gain and offset of the normalisation before it."""
    *_, bias = affine = _affine(stored, name)
    gain, offset = stored[f"{norm}.weight"], stored[f"{norm}.bias"]
    return np.vstack([gain[:, None] * affine[:-1], offset @ affine[:-1] + bias])


def _bicubic(given: int, wanted: int) -> np.ndarray:
    """Returns [wanted, given]: PyTorch's resampling, whose kernel is sharper than TensorFlow's."""
    centres = (np.arange(wanted) + 0.5) * given / wanted - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    gap = np.abs(taps - centres[:, None])
    weights = np.where(
        gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2
    )
    return (weights[..., None] * (taps.clip(0, given - 1)[..., None] == np.arange(given))).sum(1)
