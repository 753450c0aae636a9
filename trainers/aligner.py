"""Trains the model that `tf-equivariant align` uses to register two images."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("aligner", __doc__)
