"""Trains a backbone on labels, as the bound for the methods that use none."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("supervised", __doc__)
