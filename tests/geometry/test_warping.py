import numpy as np
import pytest
import tensorflow as tf
from skimage import transform

from tests.helpers import pictures
from tf_equivariant.geometry import (
    affine_matrices,
    sample_homographies,
    to_pixels,
    transform_points,
    warp,
)
from tf_equivariant.geometry.warping import inside_xla
from tf_equivariant.layers import AffineWarp


@pytest.mark.parametrize("size", [(20, 28), (31, 17)])
def test_warp_equals_scikit_image(size):
    images = np.random.default_rng(0).uniform(0, 255, (12, 20, 28, 3))
    matrices = to_pixels(sample_homographies(12), (20, 28), size).numpy().astype(float)
    wanted = [
        transform.warp(x, np.linalg.inv(m), output_shape=size, order=1, cval=128, clip=False)
        for x, m in zip(images, matrices, strict=True)
    ]
    np.testing.assert_allclose(warp(images, matrices, size, fill_value=128), wanted, atol=0.01)


@pytest.mark.parametrize("fill", ["constant", "reflect", "nearest", "wrap"])
def test_gathers_equal_the_op_and_are_what_xla_compiles(fill):
    images = np.random.default_rng(0).uniform(0, 255, (12, 10, 14, 3)).astype(np.float32)
    shrunk = sample_homographies(12, 0, 0.2, 0.05) * [0.4, 0.4, 1]
    arguments = images, to_pixels(shrunk, (10, 14), (15, 9)), (15, 9), fill, 128.0
    compiled = tf.function(lambda: warp(*arguments), jit_compile=True)
    for gathered in warp(*arguments, differentiable=True), compiled():
        np.testing.assert_allclose(gathered, warp(*arguments), atol=0.02)


def test_gathers_give_the_gradients_of_finite_differences():
    images = tf.constant(pictures(1, 48, 48), tf.float32) / 255
    start = tf.constant([[1.1, 0.1, -3.3], [-0.1, 1.2, -2.2], [1e-3, -1e-3, 1]])

    def cost(matrix, images=images):
        return tf.reduce_mean(warp(images, matrix, (30, 30), "nearest", differentiable=True) ** 2)

    with tf.GradientTape() as tape:
        tape.watch([start, images])
        value = cost(start)
    to_matrix, to_images = tape.gradient(value, [start, images])
    sizes = np.float32([[3e-3, 3e-3, 0.05], [3e-3, 3e-3, 0.05], [1e-4, 1e-4, 3e-3]])
    steps = np.eye(9, dtype=np.float32).reshape(9, 3, 3) * sizes
    changes = [(cost(start + step) - cost(start - step)) / 2 for step in steps]
    np.testing.assert_allclose((to_matrix * sizes).numpy().ravel(), changes, 0.03, 2e-7)
    # The cost is quadratic in the images.
    assert float(tf.reduce_sum(to_images * images)) == pytest.approx(2 * float(value), 1e-4)


def test_matrices_map_source_to_target_and_integers_stay_integers():
    images = pictures(2, 8, 10)
    moved = warp(images, [[1, 0, 2], [0, 1, 1], [0, 0, 1]]).numpy()
    assert moved.dtype == np.uint8
    np.testing.assert_array_equal(moved[:, 1:, 2:], images[:, :-1, :-2])
    assert not moved[:, :1].any()


def test_two_warps_equal_their_product():
    images = pictures(4, 40, 40).astype(np.float32)
    first, second = (to_pixels(sample_homographies(4, s, 0.1, 0.05), (40, 40)) for s in (0, 1))
    twice, once = warp(warp(images, first), second), warp(images, second @ first)
    assert np.abs(twice - once)[:, 12:28, 12:28].mean() < 1


def test_bad_arguments_raise_where_the_op_would_give_zeros():
    with pytest.raises(ValueError, match="mirror"):
        warp(pictures(1, 8, 8), np.eye(3), fill="mirror")
    with pytest.raises(ValueError, match=r"\(8, 8, 3\)"):
        warp(pictures(1, 8, 8)[0], np.eye(3))


# The image is 21 high and 31 wide, so its centre is (15, 10).
@pytest.mark.parametrize(
    ("parameters", "before", "after"),
    [
        ([0, 0, 0, 1, 0], (19, 7), (19, 7)),
        ([90, 0, 0, 1, 0], (19, 10), (15, 6)),
        ([0, 3, 0, 1, 0], (19, 7), (22, 7)),
        ([0, 0, 3, 1, 0], (19, 7), (19, 10)),
        ([0, 0, 0, 2, 0], (19, 7), (23, 4)),
        ([0, 0, 0, 1, 45], (15, 6), (19, 6)),
        ([90, 1, 2, 2, 45], (15, 8), (12, 8)),
    ],
    ids=["identity", "anticlockwise", "rightward", "downward", "enlarges", "top leans", "order"],
)
def test_each_affine_parameter_moves_a_dot_as_documented(parameters, before, after):
    image = np.zeros((1, 21, 31, 1), np.float32)
    image[0, before[1], before[0]] = 1
    moved = AffineWarp()(image, np.float32([parameters])).numpy()[0, ..., 0]
    assert np.unravel_index(moved.argmax(), moved.shape) == after[::-1]
    matrix = affine_matrices(parameters, (21, 31))
    np.testing.assert_allclose(transform_points(matrix, [before]), [after], atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_trace_knows_whether_xla_will_compile_it(compiled):
    assert tf.function(lambda: tf.constant(inside_xla()), jit_compile=compiled)() == compiled
