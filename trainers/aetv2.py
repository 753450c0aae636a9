"""Trains AETv2, which learns self-supervised image features by decoding homographies.

The default preset, `fast`, adds a contrastive loss, to which it owes most of its accuracy.
"""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("aetv2", __doc__)
