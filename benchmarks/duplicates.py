"""Plants near-duplicates among real images, and looks for them with `duplicates` and pHash."""

import itertools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image, ImageOps

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow

Change = Callable[[Image.Image, np.random.Generator], Image.Image]
Pair = frozenset[str]
# The copies of each kind, so that a recall is in whole percent.
_COPIES = 100


def downscaled(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.resize((round(0.6 * image.width), round(0.6 * image.height)))


def cropped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Removes a tenth of the width and of the height, shared at random between the sides."""
    (left, top), (width, height) = random.uniform(0, 0.1, 2), image.size
    box = left * width, top * height, (left + 0.9) * width, (top + 0.9) * height
    return image.crop(box)


def rotated_by_right_angles(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return image.rotate(90 * int(random.integers(1, 4)), expand=True)


def rotated(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Rotates by any angle within the frame, and fills the corners with the first pixel."""
    angle = random.uniform(0, 360)
    return image.rotate(angle, Image.Resampling.BICUBIC, fillcolor=image.getpixel((0, 0)))


def mirrored(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(image)


# Each copy is then saved as JPEG of quality 60.
CHANGES: dict[str, list[Change]] = {
    "JPEG 60": [],
    "Downscaled": [downscaled],
    "Cropped": [cropped],
    "Rotated by right angles": [rotated_by_right_angles],
    "Mirrored": [mirrored],
    "All of those": [cropped, downscaled, rotated_by_right_angles, mirrored],
    "Rotated by any angle": [rotated],
}


def plant(source: Path, folder: Path) -> dict[str, set[Pair]]:
    """Fills a folder with a set's images and some copies; returns the pairs, by their change."""
    random, files = np.random.default_rng(1), sorted(source.glob("*/*"))
    names = [f"{row}{file.suffix}" for row, file in enumerate(files)]
    for name, file in zip(names, files, strict=True):
        (folder / name).symlink_to(file.resolve())
    rows = iter(random.permutation(len(files)))
    planted: dict[str, set[Pair]] = {title: set() for title in CHANGES}
    for title, changes in CHANGES.items():
        for row in itertools.islice(rows, _COPIES):
            image = Image.open(files[row]).convert("RGB")
            for change in changes:
                image = change(image, random)
            image.save(folder / f"{row}-copy.jpg", quality=60)
            planted[title].add(Pair([names[row], f"{row}-copy.jpg"]))
    return planted


def ours(data: Path, ids: list[str]) -> list[list[str]]:
    """Returns the groups of `duplicates`. It compares pixels, so it needs no real features."""
    from tf_equivariant import duplicates

    return duplicates({"features": np.zeros((len(ids), 1)), "ids": ids}, data=data)["groups"]


def by_hash(folder: Path, ids: list[str], planted: set[Pair]) -> list[list[str]]:
    """Pairs images by pHash, at the best of their eight rotations and reflections.

    It is given the Hamming distance that has the best F1 score on these very pairs.
    """

    def hashes(name: str) -> list[np.ndarray]:
        small = Image.open(folder / name).convert("L").resize((32, 32), Image.Resampling.LANCZOS)
        poses = [small, *map(small.transpose, Image.Transpose)]
        return [imagehash.phash(pose).hash.ravel() for pose in poses]

    signs = np.array(list(map(hashes, ids)), np.float32).swapaxes(0, 1) * 2 - 1
    bits = 32 - np.max([pose @ signs[0].T for pose in signs], 0) / 2
    bits[np.tril_indices(len(ids))] = 64
    true = np.array([bits[*sorted(map(ids.index, pair))] for pair in planted])
    best = max(
        range(32), key=lambda most: (true <= most).sum() / ((bits <= most).sum() + len(true))
    )
    return np.array(ids)[np.argwhere(bits <= best)].tolist()


def scores(groups: Iterable[list[str]], planted: dict[str, set[Pair]]) -> list[str]:
    """Returns each change's recall, and the share of grouped pairs that were planted."""
    found = {Pair(pair) for group in groups for pair in itertools.combinations(group, 2)}
    recalls = [f"{100 * len(pairs & found) / len(pairs):.0f}" for pairs in planted.values()]
    return [*recalls, f"{100 * len(found & set().union(*planted.values())) / len(found):.1f}"]


def measure(source: Path, folder: Path) -> list[list[str]]:
    """Returns a set's two rows of the table: that of `duplicates`, and that of pHash."""
    planted = plant(source, folder)
    ids = sorted(path.name for path in folder.iterdir())
    hashed = by_hash(folder, ids, set().union(*planted.values()))
    return [[source.name, *scores(ours(folder, ids), planted)], ["pHash", *scores(hashed, planted)]]


def main() -> None:
    parser = Parser("python -m benchmarks.duplicates", description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="folders with a folder for each class")
    arguments = parser.parse_args()
    prepare_tensorflow()
    lines = []
    for source in arguments.sets:
        with tempfile.TemporaryDirectory() as folder:
            lines += measure(source, Path(folder))
    print(markdown(["Recall, %", *CHANGES, "Precision"], lines))


if __name__ == "__main__":
    with console():
        main()
