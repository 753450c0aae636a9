"""Keras layers that can be used alone."""

from tf_equivariant.layers.geometric import AffineWarp, FourPointDLT, RandomHomography, Warp
from tf_equivariant.layers.normalization import FusedBatchNormalization

__all__ = ["AffineWarp", "FourPointDLT", "FusedBatchNormalization", "RandomHomography", "Warp"]
