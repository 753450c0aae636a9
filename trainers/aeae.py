"""Trains the affine equivariant autoencoder, whose code keeps content and pose apart."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("aeae", __doc__)
