"""Trains AETv1, which decodes homographies under the mean squared error of their matrices."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("aetv1", __doc__)
