"""Trains a backbone on labels, as the bound for the methods that use none."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("supervised", __doc__)
