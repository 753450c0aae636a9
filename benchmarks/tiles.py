"""Cuts photographs into a small labelled data set, to stand in for ImageNet or Places."""

from pathlib import Path

import numpy as np

from tf_equivariant import UserError, load_image
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.data.io.writing import write_picture

_LEAST_SIDE = 128


def main() -> None:
    parser = Parser("python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("photographs", nargs="+", type=Path, help="each becomes a class")
    parser.add_argument("--train", type=int, default=108, help="tiles from each one's left")
    parser.add_argument("--test", type=int, default=8, help="and from its right third")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    for path in arguments.photographs:
        photograph = load_image(path)
        parts = np.split(photograph, [2 * photograph.shape[1] // 3], axis=1)
        if min(parts[1].shape[:2]) < _LEAST_SIDE:
            raise UserError(f"{path} must be at least {3 * _LEAST_SIDE}×{_LEAST_SIDE} pixels")
        for split, part in zip(("train", "test"), parts, strict=True):
            for index in range(getattr(arguments, split)):
                size = random.integers(_LEAST_SIDE, np.minimum(part.shape[:2], 400) + 1)
                top, left = random.integers(part.shape[:2] - size + 1)
                tile = part[top : top + size[0], left : left + size[1]]
                write_picture(arguments.out / split / path.stem / f"{index}.jpg", tile)


if __name__ == "__main__":
    with console():
        main()
