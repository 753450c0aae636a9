"""Trains a backbone on labels, as an upper bound for the self-supervised methods."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("supervised", __doc__)
