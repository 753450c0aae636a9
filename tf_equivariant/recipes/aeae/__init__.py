"""The affine equivariant autoencoder (AEAE)."""
