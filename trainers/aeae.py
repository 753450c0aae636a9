"""Trains the affine equivariant autoencoder, whose code keeps content and pose apart."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("aeae", __doc__)
