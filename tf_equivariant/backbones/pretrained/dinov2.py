"""DINOv2 (Oquab et al., 2023), a vision transformer whose class token gives the features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_equivariant.backbones.pretrained import Arrays, Pretrained
from tf_equivariant.backbones.pretrained.tokens import AllTokens, MergedTokens, OneImage, on_patches

# The longest side for `patch_tokens`, in patches. Attention's memory grows as its fourth power.
MOST_PATCHES = 48


class DINOv2(Pretrained):
    """`block1` to `block4` are the patch tokens after each quarter of the layers.

    Given a foreground, the features are twice as wide: the class token, and the mean of the
    object's own tokens at `block3`, which makes up for what merging costs the class token.
    """

    has_tokens = True

    def configure(self, config: Mapping[str, Any]) -> None:
        self.least_side = self.patch = config["patch_size"]
        self.depth, self.heads = config["num_hidden_layers"], config["num_attention_heads"]
        self.epsilon, self.gated = config["layer_norm_eps"], config.get("use_swiglu_ffn", False)
        self.grid = self.size[0] // self.patch, self.size[1] // self.patch

    def convert_weights(self, stored: Arrays) -> dict[str, np.ndarray]:
        # The position embeddings are interpolated to this grid of patches.
        positions, stem = stored["embeddings.position_embeddings"][0], "embeddings.patch_embeddings"
        side, width = round((len(positions) - 1) ** 0.5), positions.shape[1]
        rows, columns = (_bicubic(side, count) for count in self.grid)
        table = positions[1:].reshape(side, side, -1)
        # `patch_tokens` needs them on their own grid, which only some exports store.
        self.own_positions = table + stored[f"{stem}.projection.bias"]
        table = np.einsum("ya,xb,abc->yxc", rows, columns, table, optimize=True)
        weights = {
            "patches": stored[f"{stem}.projection.weight"].transpose(2, 3, 1, 0).reshape(-1, width),
            "positions": table + stored[f"{stem}.projection.bias"],
            "class": stored["embeddings.cls_token"][0] + positions[:1],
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
            parts["attention_out"] = (
                _affine(own, "attention.output.dense") * own["layer_scale1.lambda1"]
            )
            parts["mlp_in"] = _after_norm(own, "norm2", f"mlp.{inner}")
            parts["mlp_out"] = _affine(own, f"mlp.{outer}") * own["layer_scale2.lambda1"]
            for name, affine in parts.items():
                weights |= {f"{name}{number}": affine[:-1], f"{name}{number}_bias": affine[-1]}
        return weights

    def encode(self, pixels: tf.Tensor, foreground: tf.Tensor | None) -> dict[str, tf.Tensor]:
        frozen, maps = self.frozen, {}
        (rows, columns), (inputs, width) = self.grid, frozen["patches"].shape
        # The patch embedding is a product, since a convolution may be slow on one image.
        pixels = pixels[:, : rows * self.patch, : columns * self.patch]
        patches = tf.reshape(tf.nn.space_to_depth(pixels, self.patch), [-1, inputs])
        patches = tf.reshape(patches @ frozen["patches"].value, [-1, rows, columns, width])
        patches = tf.reshape(patches + frozen["positions"], [-1, rows * columns, width])
        class_token = tf.tile(frozen["class"].value[None], [tf.shape(pixels)[0], 1, 1])
        tokens = tf.concat([class_token, patches], 1)
        layout = AllTokens(tokens, self.heads)
        if foreground is not None:
            foreground = on_patches(foreground, self.size, self.patch)
            layout = MergedTokens(tokens, self.heads, foreground)
        tokens = layout.rows
        ends = {end: f"block{quarter}" for quarter, end in enumerate(self._block_ends(), 1)}
        pooled = []
        for number in range(self.depth):
            before, tokens = tokens, self._layer(number, tokens, layout)
            if name := ends.get(number + 1):
                maps[name] = tf.reshape(layout.patches(tokens), [-1, rows, columns, width])
            if foreground is not None and number + 1 == self._block_ends()[2]:
                weights = tf.cast(tf.reshape(foreground, [-1, 1, rows * columns]), tf.float32)
                total = (weights @ layout.patches(self._layer_norm(tokens)))[:, 0]
                pooled.append(total / tf.maximum(tf.reduce_sum(weights, 2), 1.0))
        # The class token is computed apart, so that a graph without the maps skips most of a layer.
        token = self._layer(self.depth - 1, before, layout, class_only=True)[:, 0]
        token = self._layer_norm(token) * frozen["gain"] + frozen["offset"]
        return {**maps, "features": tf.concat([token, *pooled], 1)}

    def patch_tokens(self, pixels: tf.Tensor, positions: tf.Tensor, blocks: int) -> list[tf.Tensor]:
        """Returns the normalised patch tokens [rows · columns, D] of each of the first `blocks`.

        `pixels` [H, W, 3] is one standardised image, of 1 to `MOST_PATCHES` whole patches a side,
        and `positions` are the `own_positions`.
        """
        kernel, side = self.frozen["patches"].value, positions.shape[0]
        # The interpolation's weights for each number of patches, padded to one shape.
        weights = np.zeros((MOST_PATCHES + 1, MOST_PATCHES, side), np.float32)
        for count in range(1, MOST_PATCHES + 1):
            weights[count, :count] = _bicubic(side, count)
        table = tf.constant(weights)
        rows, columns = (table[n, :n] for n in tf.unstack(tf.shape(pixels)[:2] // self.patch))
        positions = tf.einsum("xb,ybc->yxc", columns, tf.einsum("ya,abc->ybc", rows, positions))
        patches = tf.reshape(tf.nn.space_to_depth(pixels[None], self.patch), [-1, kernel.shape[0]])
        patches = patches @ kernel + tf.reshape(positions, [-1, kernel.shape[1]])
        tokens, found = tf.concat([self.frozen["class"].value, patches], 0)[None], []
        layout, ends = OneImage(tokens, self.heads), self._block_ends()[:blocks]
        for number in range(ends[-1]):
            tokens = self._layer(number, tokens, layout)
            found += [self._layer_norm(tokens)[0, 1:]] * ends.count(number + 1)
        return found

    def _block_ends(self) -> list[int]:
        """Returns how many layers lead to each of the four blocks."""
        return [-(-quarter * self.depth // 4) for quarter in range(1, 5)]

    def _layer(
        self, number: int, tokens: tf.Tensor, layout: AllTokens, class_only: bool = False
    ) -> tf.Tensor:
        """Applies a pre-norm transformer layer. With `class_only` it returns [N, 1, D]."""

        def dense(name: str, rows: tf.Tensor) -> tf.Tensor:
            kernel, bias = self.frozen[f"{name}{number}"], self.frozen[f"{name}{number}_bias"]
            product = tf.reshape(rows, [-1, rows.shape[2]]) @ kernel.value
            leading = [-1, rows.shape[1]] if rows.shape[1] else [1, -1]
            # Reshaping first keeps oneDNN from fusing the bias and GELU, which takes 20% longer.
            return tf.reshape(product, [*leading, kernel.shape[1]]) + bias.value

        queries = normed = self._layer_norm(tokens)
        keys, values = (layout.by_head(dense(name, normed)) for name in ("key", "value"))
        outputs = layout
        if class_only:
            queries, tokens = layout.class_tokens(normed), layout.class_tokens(tokens)
            outputs = AllTokens(tokens, self.heads)
        logits = tf.matmul(outputs.by_head(dense("query", queries)), keys, transpose_b=True)
        tokens += dense("attention_out", outputs.from_heads(layout.attention(logits) @ values))
        hidden = dense("mlp_in", self._layer_norm(tokens))
        if self.gated:
            gate, values = tf.split(hidden, 2, 2)
            return tokens + dense("mlp_out", tf.nn.silu(gate) * values)
        # LiteRT has no `erf`, but its converter recognises GELU in this very form.
        return tokens + dense("mlp_out", hidden * 0.5 * (tf.math.erf(hidden * 0.5**0.5) + 1))

    def _layer_norm(self, tokens: tf.Tensor) -> tf.Tensor:
        centred = tokens - tf.reduce_mean(tokens, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + self.epsilon)


def _affine(stored: Arrays, name: str) -> np.ndarray:
    """Returns a linear layer as [inputs + 1, outputs], with the bias as the last row."""
    kernel = stored[f"{name}.weight"].T
    return np.vstack([kernel, stored.get(f"{name}.bias", 0 * kernel[0])])


def _after_norm(stored: Arrays, norm: str, name: str) -> np.ndarray:
    """Returns `_affine`, with the preceding layer normalisation's gain and offset folded in."""
    affine = _affine(stored, name)
    gain, offset = stored[f"{norm}.weight"], stored[f"{norm}.bias"]
    return np.vstack([gain[:, None] * affine[:-1], offset @ affine[:-1] + affine[-1]])


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns PyTorch's bicubic weights [new, old], whose kernel is sharper than TensorFlow's."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    gap = np.abs(taps - centres[:, None])
    weights = np.where(
        gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2
    )
    return (weights[..., None] * (taps.clip(0, old - 1)[..., None] == np.arange(old))).sum(1)
