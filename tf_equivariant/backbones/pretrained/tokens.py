"""How a vision transformer's tokens are laid out: all of them, or with the background's merged.

A transformer's cost grows with its tokens, and most patches of an object on a plain background are
empty. `find_foreground` tells which are not, and `MergedTokens` makes one token of the empty ones
in each cell of a coarse grid. With *proportional attention* (Bolya et al., "Token Merging", 2023),
that token draws as much attention as the patches that it stands for.
"""

import numpy as np
import tensorflow as tf

# A pixel is background if no channel differs from it by more than this, of 255. A lower value keeps
# fainter objects, and also more of the noise and of JPEG's ringing.
_TOLERANCE = 10.0
# In a faint image the tolerance is at most this share of the greatest contrast, or all of the
# object might be merged away.
_FAINT_TOLERANCE = 0.15
# Cells on each side of the coarse grid. More keep the background's positions better, and cost more.
_CELLS = 3
# The attention logit of a slot that only pads an image's tokens to the longest in its batch.
_PADDING_LOGIT = -1e4


class AllTokens:
    """Lays out the tokens [N, 1 + P, D] of each image: the class token, and then every patch.

    `rows` are the tokens as the transformer's layers take them, [A, B, D]. The methods convert
    from and to that layout.
    """

    def __init__(self, tokens: tf.Tensor, heads: int) -> None:
        self.rows, self.heads = tokens, heads

    def by_head(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns [N, heads, tokens, D / heads], for attention."""
        shape = [-1, rows.shape[1], self.heads, rows.shape[2] // self.heads]
        return tf.transpose(tf.reshape(rows, shape), [0, 2, 1, 3])

    def from_heads(self, values: tf.Tensor) -> tf.Tensor:
        """Undoes `by_head`."""
        _, heads, count, width = values.shape
        return tf.reshape(tf.transpose(values, [0, 2, 1, 3]), [-1, count, heads * width])

    def attention(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the attention weights for logits [N, heads, queries, tokens]."""
        return tf.nn.softmax(logits)

    def class_tokens(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns [N, 1, D]."""
        return rows[:, :1]

    def patches(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns each patch's token, [N, P, D]."""
        return rows[:, 1:]


class OneImage(AllTokens):
    """Lays out the tokens [1, T, D] of one image, where T is not known until the graph runs."""

    def by_head(self, rows: tf.Tensor) -> tf.Tensor:
        shape = [1, -1, self.heads, rows.shape[2] // self.heads]
        return tf.transpose(tf.reshape(rows, shape), [0, 2, 1, 3])

    def from_heads(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(values, [0, 2, 1, 3]), [1, -1, self.rows.shape[2]])


class MergedTokens(AllTokens):
    """Merges the patches that lie outside `foreground`, which is bool [N, rows, columns].

    Images then have different numbers of tokens, so all are packed into one sequence [1, T, D], and
    only attention pads them. An image's result does not depend on the rest of its batch.
    """

    def __init__(self, tokens: tf.Tensor, heads: int, foreground: tf.Tensor) -> None:
        slots = _slots(foreground)
        longest = tf.maximum(tf.reduce_max(slots), 0) + 1  # An empty batch has no maximum.
        members = tf.cast(tf.range(longest)[:, None] == slots[:, None], tf.float32)
        sizes = tf.reduce_sum(members, 2)  # [N, K]: the patches that each slot stands for
        used, sizes = sizes > 0, tf.maximum(sizes, 1.0)
        self._logits = tf.where(used, tf.math.log(sizes), _PADDING_LOGIT)[:, None, None]

        # Each slot's place in the packed sequence. Padding repeats its image's last token.
        places = tf.cumsum(tf.reshape(tf.cast(used, tf.int32), [-1])) - 1
        self._places = tf.reshape(places, tf.shape(used))
        self._patch_places = self._places[:, :1] + slots[:, 1:]
        # Each token's place among the padded slots [N · K].
        kept = tf.cast(tf.where(tf.reshape(used, [-1]))[:, 0], tf.int32)
        means = tf.reshape(members @ tokens / sizes[..., None], [-1, tokens.shape[2]])
        super().__init__(tf.gather(means, kept)[None], heads)

        # One gather both pads the tokens and transposes their heads, and another undoes that.
        head, image, slot = tf.range(heads), kept[:, None] // longest, kept[:, None] % longest
        self._padding = self._places[:, None] * heads + head[:, None]
        self._packing = (image * heads + head) * longest + slot

    def by_head(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(rows, [-1, rows.shape[2] // self.heads]), self._padding)

    def from_heads(self, values: tf.Tensor) -> tf.Tensor:
        packed = tf.gather(tf.reshape(values, [-1, values.shape[3]]), self._packing)
        return tf.reshape(packed, [1, -1, self.rows.shape[2]])

    def attention(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits + self._logits)

    def class_tokens(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(rows[0], self._places[:, 0])[:, None]

    def patches(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(rows[0], self._patch_places)


def find_foreground(images: tf.Tensor, background: np.ndarray) -> tf.Tensor:
    """Returns bool [N, H, W]: which pixels of images [N, H, W, C] differ from `background` [C]."""
    contrast = tf.reduce_max(tf.abs(tf.cast(images, tf.float32) - background), 3)
    greatest = tf.reduce_max(contrast, [1, 2], keepdims=True)
    return contrast > tf.minimum(_FAINT_TOLERANCE * greatest, _TOLERANCE)


def on_patches(mask: tf.Tensor, size: tuple[int, int], patch: int) -> tf.Tensor:
    """Returns bool [N, rows, columns]: the patches that a mask touches, stretched to `size`."""
    rows, columns = (_overlaps(*each, patch) for each in zip(mask.shape[1:], size, strict=True))
    return tf.matmul(rows, tf.cast(mask, tf.float32) @ columns, transpose_a=True) > 0


def _slots(foreground: tf.Tensor) -> tf.Tensor:
    """Numbers each image's merged tokens from 0, and returns that of each token, [N, 1 + P]."""
    _, rows, columns = foreground.shape
    row, column = np.indices((rows, columns), np.int32).reshape(2, -1)
    cells = row * _CELLS // rows * _CELLS + column * _CELLS // columns
    is_kept = tf.reshape(foreground, [-1, rows * columns])
    kept = tf.cast(is_kept, tf.float32)
    has_background = tf.minimum((1 - kept) @ np.eye(_CELLS**2, dtype=np.float32)[cells], 1.0)
    # The class token comes first, then the cells that have background, and then the foreground.
    numbers = tf.cast(tf.cumsum(tf.concat([has_background, kept], 1), 1), tf.int32)
    slots = tf.where(is_kept, numbers[:, _CELLS**2 :], tf.gather(numbers, cells, axis=1))
    return tf.pad(slots, [[0, 0], [1, 0]])


def _overlaps(pixels: int, stretched: int, patch: int) -> np.ndarray:
    """Returns float32 [pixels, patches], which is 1 where the two overlap along one axis."""
    pixel, number = np.ogrid[:pixels, : stretched // patch]
    starts_before_end = pixel * stretched < (number + 1) * patch * pixels
    ends_after_start = (pixel + 1) * stretched > number * patch * pixels
    return (starts_before_end & ends_after_start).astype(np.float32)
