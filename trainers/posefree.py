"""Learns what a thing is, apart from which way it lies; and which way that is."""

from tf_equivariant.commands.train import main

if __name__ == "__main__":
    main("posefree", __doc__)
