"""Trains AETv1, which decodes homographies under the mean squared error of their matrices."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("aetv1", __doc__)
