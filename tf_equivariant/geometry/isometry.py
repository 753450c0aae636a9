"""The Euclidean group E(2): rotations, reflections and translations of the plane.

An object's pose is the `Isometry` that takes it from upright and centred at the origin to its place
in an image's pixels. `upright_matrix` undoes a pose, which puts the object in its canonical frame.
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry.matrices import from_rows

_RADIANS = math.pi / 180  # in one degree


class Isometry(NamedTuple):
    """Mirrors left to right if `mirrored`, then rotates about the origin, and then shifts.

    Make one with `of` or `sample`. Leading dimensions broadcast between two of them.

    Args:
        angle: float32 [...], in degrees anticlockwise on the screen, from −180 to 180.
        mirrored: bool [...].
        shift: float32 [..., 2], as (x, y) with y down.

    Example:
        >>> motion = Isometry.of(angle=30, shift=(4, 0))
        >>> float(motion.compose(motion).angle)
        60.0
    """

    angle: tf.Tensor
    mirrored: tf.Tensor
    shift: tf.Tensor

    @classmethod
    def of(cls, angle: Any = 0.0, mirrored: Any = False, shift: Any = (0.0, 0.0)) -> "Isometry":
        """Builds one from numbers, arrays or tensors that broadcast; by default, the identity."""
        angle, mirrored = tf.cast(angle, tf.float32), tf.cast(mirrored, tf.float32)
        shift = tf.cast(shift, tf.float32)
        zero = tf.zeros_like(angle + mirrored + shift[..., 0])
        wrapped = angle - 360 * tf.round(angle / 360)
        return cls(wrapped + zero, mirrored + zero > 0, shift + zero[..., None])

    @classmethod
    def sample(cls, draws: Draws, flip: bool = True, reach: float = 0.0) -> "Isometry":
        """Draws [N] uniformly: any angle, half mirrored if `flip`, shifts within ± `reach`."""
        angle, shift = draws.uniform(low=-180.0, high=180.0), draws.uniform(2, low=-1.0)
        return cls(angle, draws.chance(0.5 * flip), reach * shift)

    def compose(self, first: "Isometry") -> "Isometry":
        """Returns the isometry that applies `first` and then this one: the matrix product."""
        shift = self.apply(first.shift[..., None, :])[..., 0, :]
        mirrored = tf.not_equal(self.mirrored, first.mirrored)
        return self.of(self.angle + self._sign() * first.angle, mirrored, shift)

    def inverse(self) -> "Isometry":
        """Returns the isometry that undoes this one."""
        linear = self.of(-self._sign() * self.angle, self.mirrored)
        return linear.compose(self.of(shift=-self.shift))

    def apply(self, points: Any) -> tf.Tensor:
        """Transforms (x, y) points [..., P, 2]."""
        x, y = tf.unstack(tf.cast(points, tf.float32), 2, axis=-1)
        (a, b), (c, d) = ([entry[..., None] for entry in row] for row in self._linear())
        return tf.stack([a * x + b * y, c * x + d * y], -1) + self.shift[..., None, :]

    def matrix(self) -> tf.Tensor:
        """Returns the homogeneous matrices, float32 [..., 3, 3]."""
        top, middle = self._linear()
        return from_rows([*top, self.shift[..., 0]], [*middle, self.shift[..., 1]], [0, 0, 1])

    def distance(self, other: "Isometry") -> tf.Tensor:
        """Returns the geodesic distance [...], √(radians² + shift²).

        It is infinite if only one of the two is mirrored, since no path in E(2) joins them.
        """
        gap = self.of(other.angle - self.angle, shift=other.shift - self.shift)
        squared = (gap.angle * _RADIANS) ** 2 + tf.reduce_sum(gap.shift**2, -1)
        # The derivative of √ is infinite at 0, which would give a squared distance a NaN gradient.
        length = tf.where(squared > 0, tf.sqrt(tf.where(squared > 0, squared, 1.0)), 0.0)
        return tf.where(tf.equal(self.mirrored, other.mirrored), length, math.inf)

    def _sign(self) -> tf.Tensor:
        return tf.where(self.mirrored, -1.0, 1.0)

    def _linear(self) -> list[list[tf.Tensor]]:
        cosine, sine = tf.cos(self.angle * _RADIANS), tf.sin(self.angle * _RADIANS)
        return [[self._sign() * cosine, sine], [-self._sign() * sine, cosine]]


def before_fitting(poses: Isometry, resizing: tf.Tensor) -> Isometry:
    """Maps poses [N] back to the original images, which the matrix `resizing` [3, 3] resized."""
    scale, offset = tf.linalg.diag_part(resizing)[:2], resizing[:2, 2]
    # A resize that changes the aspect ratio also changes the direction of the object's axis.
    x, y = tf.unstack(Isometry.of(poses.angle).apply([[0, -1]])[:, 0] / scale, axis=1)
    angle = tf.atan2(-x, -y) * (180 / math.pi)
    return Isometry.of(angle, poses.mirrored, (poses.shift - offset) / scale)


def upright_side(size: Any) -> tf.Tensor:
    """Returns the side, in pixels, of the square that holds an (H, W) image once it is rotated.

    An image within 2% of square keeps its size. Any other is probably a tight crop, whose corners
    matter, so it gets its diagonal.
    """
    diagonal = tf.cast(tf.math.ceil(tf.norm(tf.cast(size, tf.float32))), tf.int32)
    longer = tf.reduce_max(size)
    return tf.where(50 * tf.abs(size[0] - size[1]) <= longer, longer, diagonal)


def upright_matrix(poses: Isometry, side: tf.Tensor) -> tf.Tensor:
    """Returns matrices [N, 3, 3] from pixels to squares with the object upright and centred."""
    middle = (tf.cast(side, tf.float32) - 1) / 2
    return Isometry.of(shift=[middle, middle]).compose(poses.inverse()).matrix()
