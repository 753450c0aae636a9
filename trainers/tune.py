"""Searches a method's settings. The budget flags set one full trial's; the default is 2 minutes."""

from tf_equivariant.commands.tune import main

if __name__ == "__main__":
    main(__doc__)
