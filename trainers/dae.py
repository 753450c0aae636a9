"""Trains a denoising autoencoder: a baseline for AEAE."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("dae", __doc__)
