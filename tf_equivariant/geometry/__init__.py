"""Planar geometry as TensorFlow functions on points, 3×3 matrices and images.

A matrix maps the source's (x, y) to the target's, with y down. It is written either in pixels or
in the unit frame, in which an image spans [-1, 1]; `to_pixels` and `to_unit` convert between them.
See `docs/formats.md`.
"""

from tf_equivariant.geometry.geodesic import geodesic_loss, project_to_sr3
from tf_equivariant.geometry.homography import (
    affine_matrices,
    homography_from_points,
    sample_homographies,
)
from tf_equivariant.geometry.isometry import Isometry
from tf_equivariant.geometry.matrices import corner_error, to_pixels, to_unit, transform_points
from tf_equivariant.geometry.warping import warp

__all__ = [
    "Isometry",
    "affine_matrices",
    "corner_error",
    "geodesic_loss",
    "homography_from_points",
    "project_to_sr3",
    "sample_homographies",
    "to_pixels",
    "to_unit",
    "transform_points",
    "warp",
]
