"""The affine equivariant autoencoder."""
