"""Trains a denoising autoencoder: a baseline for AEAE."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("dae", __doc__)
