"""Trains AETv2, which learns image features by decoding homographies."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("aetv2", __doc__)
