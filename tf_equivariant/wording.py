"""Counts, as messages say them."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Returns "1 image" or "1,200 images". Give `plural` unless it is the noun with an "s".

    A verb can follow the noun: `counted(n, "pose is", "poses are")`.
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
