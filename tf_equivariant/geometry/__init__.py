"""Pure tensor functions on points, matrices and images. See `docs/conventions.md`."""

from tf_equivariant.geometry.affine import affine_matrices
from tf_equivariant.geometry.geodesic import geodesic_loss, project_to_sr3
from tf_equivariant.geometry.homography import homography_from_points, sample_homographies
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
