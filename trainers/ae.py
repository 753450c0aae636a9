"""Trains a plain autoencoder: a baseline for AEAE."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("ae", __doc__)
