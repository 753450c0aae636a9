"""Trains a plain autoencoder: a baseline for AEAE."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("ae", __doc__)
