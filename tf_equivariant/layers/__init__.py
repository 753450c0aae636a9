"""Keras layers. Those listed here are public, and can be used and saved in any model."""

from tf_equivariant.layers.accelerated import FusedBatchNormalization
from tf_equivariant.layers.geometric import AffineWarp, FourPointDLT, RandomHomography, Warp

__all__ = ["AffineWarp", "FourPointDLT", "FusedBatchNormalization", "RandomHomography", "Warp"]
