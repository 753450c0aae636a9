"""Keras layers that can be used alone."""

from tf_equivariant.layers.fused import FusedBatchNormalization
from tf_equivariant.layers.geometric import AffineWarp, FourPointDLT, RandomHomography, Warp

__all__ = ["AffineWarp", "FourPointDLT", "FusedBatchNormalization", "RandomHomography", "Warp"]
