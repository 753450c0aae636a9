"""Trains rotation-invariant features and a pose, for objects with no preferred orientation."""

from tf_equivariant import trainer_main

if __name__ == "__main__":
    trainer_main("posefree", __doc__)
