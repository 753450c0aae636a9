"""Drop-in Keras layers that train faster on a CPU.

`FusedBatchNormalization` runs as one op where Keras uses many, and `Dense` keeps two ops apart.
`Conv2D` uses Fourier and Winograd convolution (Mathieu et al., 2014; Lavin and Gray, 2016), which
transform the maps and the kernel, multiply them pointwise, and transform back. Here each transform
is a small real matrix, so every stage is a matrix product that TensorFlow can differentiate.
"""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# The fan-in is the kernel's area times its input channels. Below this one, the transforms cost more
# than they save.
_MIN_FAN_IN = 1_500
# On small maps they cost less, and the direct op's gradient is several times slower than its peak.
_MIN_FAN_IN_IF_SMALL = 288
_SMALL_SIDE = {tf.float32: 8, tf.bfloat16: 6}  # the longest side of a small map, in pixels
# Up to this side, in pixels, one 2-D transform is cheaper than two 1-D passes over the values.
_MAX_KRONECKER_SIDE = 8
# The kernel is transformed at every step, which a smaller batch does not repay.
_MIN_BATCH = 32
# The kernel becomes one matrix for each frequency, so that cost grows with the map's area.
_MAX_SIDE = 32


@keras.saving.register_keras_serializable("tf_equivariant")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Keras's `BatchNormalization`, with its arguments, weights and results, but faster.

    Keras's layer casts to float32 and runs a dozen ops, which take almost half of a bfloat16
    step. This one runs `FusedBatchNormV3` on NHWC maps, and leaves other cases to Keras.

    Example:
        >>> import numpy as np
        >>> maps = np.float32([1, 3]).reshape(2, 1, 1, 1)
        >>> FusedBatchNormalization()(maps, training=True).numpy().ravel().tolist()
        [-1.0, 1.0]
    """

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        standard = self.scale and self.center and not self.renorm and not self.synchronized
        if not (standard and mask is None and inputs.shape.rank == 4 and self.axis in (-1, 3)):
            return super().call(inputs, training=training, mask=mask)

        updating = bool(training and self.trainable)
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=tf.cast(inputs, self.compute_dtype),
            scale=self.gamma.value,
            offset=self.beta.value,
            mean=[] if updating else self.moving_mean.value,
            variance=[] if updating else self.moving_variance.value,
            epsilon=self.epsilon,
            is_training=updating,
        )
        if updating:
            # The op reports the unbiased variance, and Keras tracks the biased one.
            count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
            variance *= (count - 1) / count
            for moving, batch in (self.moving_mean, mean), (self.moving_variance, variance):
                moving.assign(moving.value * self.momentum + batch * (1 - self.momentum))
        return outputs


class Dense(keras.layers.Dense):
    """Keras's `Dense`, with its arguments, weights and results.

    TensorFlow fuses a product and its bias into one oneDNN op, which in float32 takes up to twice
    as long on a training batch as the two do apart. A reshape between them prevents that.

    The class must keep its parent's name, by which a `.keras` file finds the layer's weights.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        known_batch = inputs.shape.rank == 2 and inputs.shape[0]
        if not (known_batch and self.use_bias and inputs.dtype == tf.float32):
            return super().call(inputs)
        products = tf.reshape(tf.matmul(inputs, self.kernel.value), [-1, 1, self.units])
        return tf.reshape(self.activation(products + self.bias.value), [-1, self.units])


class Conv2D(keras.layers.Conv2D):
    """Keras's `Conv2D` without a bias, with the same arguments, weights and results.

    On a CPU, training is bound by multiplications, and a wide kernel needs 2 to 10 times fewer of
    them in the Fourier or Winograd domain. Inference and GPUs use the direct op.

    The class must keep its parent's name, by which a `.keras` file finds the layer's weights.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "use_bias": False})

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training and self._transform_is_faster(inputs):
            return self.activation(fourier_convolution(inputs, self.kernel.value))
        return super().call(inputs)

    def _transform_is_faster(self, maps: tf.Tensor) -> bool:
        if not maps.shape.is_fully_defined() or maps.dtype not in _SMALL_SIDE:
            return False
        side = max(maps.shape[1:3])
        min_fan_in = _MIN_FAN_IN if side > _SMALL_SIDE[maps.dtype] else _MIN_FAN_IN_IF_SMALL
        return (
            {*self.strides, *self.dilation_rate, self.groups} == {1}
            and (self.padding, self.data_format) == ("same", "channels_last")
            and maps.shape[0] >= _MIN_BATCH
            and side <= _MAX_SIDE
            and np.prod(self.kernel.shape[:3]) >= min_fan_in
            and not tf.config.get_visible_devices("GPU")
        )


def fourier_convolution(maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Returns `tf.nn.conv2d(maps, kernel, 1, "SAME")`, for [N, H, W, C] and [h, w, C, D].

    Each axis uses whichever of the Fourier and Winograd transforms needs fewer products. In
    bfloat16 the relative error is 0.8%, where that of the direct op is 0.2%.
    """
    lengths, bfloat = maps.shape[1:3], maps.dtype == tf.bfloat16
    if bfloat and _bfloat16_products_are_truncated():
        exact = fourier_convolution(tf.cast(maps, tf.float32), tf.cast(kernel, tf.float32))
        return tf.cast(exact, tf.bfloat16)
    down, across = (_transforms(lengths[axis], kernel.shape[axis], bfloat) for axis in (0, 1))
    of_maps, of_kernel, back = zip(down, across, strict=True)
    apply = _apply_kronecker if max(lengths) <= _MAX_KRONECKER_SIDE else _apply_separable
    products = apply(*of_maps, tf.transpose(maps, [1, 2, 0, 3])) @ apply(*of_kernel, kernel)
    return tf.transpose(apply(*back, products), [2, 0, 1, 3])


@functools.cache
def _bfloat16_products_are_truncated() -> bool:
    """Returns whether a bfloat16 matrix product is rounded towards zero on this processor.

    Where oneDNN has no bfloat16 kernel, as without AVX-512, TensorFlow multiplies in float32 and
    then drops the low bits. Each product then shrinks by 0.3%, and a chain of them by up to 2%.
    Settings of oneDNN decide this as well as the processor does, so it is measured.
    """
    spacing = 2.0**-7  # between bfloat16 numbers just above 1
    with tf.init_scope():
        terms = tf.constant([[[1, 0.75 * spacing]]] * 2, tf.bfloat16)
        sums = terms @ tf.ones((2, 2, 1), tf.bfloat16)
        return float(sums[0, 0, 0]) == 1


def _apply_separable(down: np.ndarray, across: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """Multiplies the first axis of [H, W, A, B] by one matrix, and the second by another."""
    height, width, *rest = values.shape
    values = tf.constant(down, values.dtype) @ tf.reshape(values, [height, -1])
    values = tf.constant(across, values.dtype) @ tf.reshape(values, [len(down), width, -1])
    return tf.reshape(values, [len(down), len(across), *rest])


def _apply_kronecker(down: np.ndarray, across: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    height, width, *rest = values.shape
    both = tf.constant(np.kron(down, across), values.dtype)
    return tf.reshape(both @ tf.reshape(values, [height * width, -1]), [len(down), -1, *rest])


@functools.cache
def _transforms(length: int, taps: int, bfloat: bool) -> tuple[np.ndarray, ...]:
    """Returns real A, B and C for which C (A x · B w) is x [length] correlated with w [taps]."""
    # Above a length of 2, Winograd's doubles the rounding error, which bfloat16 cannot afford.
    suits = taps == 3 and (length == 2 or not bfloat)
    candidates = [_fourier(length, taps), *([_winograd(length)] if suits else [])]
    return tuple(
        np.ascontiguousarray(x, np.float32) for x in min(candidates, key=lambda x: len(x[0]))
    )


def _winograd(length: int) -> tuple[np.ndarray, ...]:
    """Returns Winograd's F(4, 3), six products for four outputs; or three for a length of 2."""
    if length == 2:
        of_kernel = [[0, 1, 0], [0, -1, 1], [1, -1, 0]]
        return tuple(map(np.array, ([[1, 1], [0, 1], [1, 0]], of_kernel, [[1, 1, 0], [1, 0, 1]])))

    def powers(count: int) -> np.ndarray:
        """Evaluates a polynomial at five points, which keep the rounding small, and at infinity."""
        return np.vstack([np.vander([0, 2 / 3, -2 / 3, 1.5, -1.5], count, True), np.eye(count)[-1]])

    tiles = range(0, length, 4)
    a = np.vstack([np.linalg.inv(powers(6)).T @ np.eye(6, length, start - 1) for start in tiles])
    c = np.hstack([np.eye(length, 4, -start) @ powers(4).T for start in tiles])
    return a, np.tile(powers(3), (len(tiles), 1)), c


def _fourier(length: int, taps: int) -> tuple[np.ndarray, ...]:
    """Returns the real discrete Fourier transform, padded so that the signal does not wrap."""
    period = length + taps // 2
    frequencies = np.arange(period // 2 + 1)[:, None]

    def waves(positions: np.ndarray) -> np.ndarray:
        return np.exp(-2j * np.pi * frequencies * positions / period)

    x, w = waves(np.arange(length)), waves((taps - 1) // 2 - np.arange(taps))
    paired = 2 * frequencies % period > 0
    y = x * (1 + paired) / period
    # Gauss's trick makes a complex product from three real ones. A real frequency needs only one.
    kept = np.concatenate([np.ones_like(paired), paired, paired])[:, 0]
    parts = (
        [x.real + x.imag, x.real, x.imag],
        [w.real, w.imag - w.real, w.real + w.imag],
        [y.real + y.imag, y.imag, -y.real],
    )
    a, b, c = (np.concatenate(part)[kept] for part in parts)
    return a, b, c.T
