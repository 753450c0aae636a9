"""Tunes a method's hyperparameters. The budget is that of one full trial, by default 2 minutes."""

from tf_equivariant.commands.tune import main

if __name__ == "__main__":
    main(__doc__)
