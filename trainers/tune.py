"""Tunes a method's hyperparameters. The budget is that of one full trial, by default 2 minutes."""

from tf_equivariant.commands.train import tuner_main

if __name__ == "__main__":
    tuner_main(__doc__)
