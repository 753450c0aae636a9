"""Trains AEAE, the affine equivariant autoencoder, whose code separates content from pose."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("aeae", __doc__)
