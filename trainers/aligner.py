"""Trains the model that `tf-equivariant align` uses to register two images."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("aligner", __doc__)
