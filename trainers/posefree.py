"""Learns what a thing is, apart from which way it lies; and which way that is."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("posefree", __doc__)
