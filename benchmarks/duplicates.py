"""Plants changed copies among real images, and looks for them with `duplicates` and with pHash."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import imagehash
import numpy as np
from PIL import Image, ImageOps

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow

Change = Callable[[Image.Image, np.random.Generator], Image.Image]
Pair = frozenset[str]
_EACH, _BLANKS = 100, 500


def shrunken(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.resize((round(0.6 * image.width), round(0.6 * image.height)))


def cut(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Takes a tenth of the width and of the height, shared at random between the sides."""
    (left, top), (width, height) = random.uniform(0, 0.1, 2), image.size
    box = left * width, top * height, (left + 0.9) * width, (top + 0.9) * height
    return image.crop(box)


def quarter_turned(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return image.rotate(90 * int(random.integers(1, 4)), expand=True)


def turned(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Turns it by any angle within its frame, and fills the corners with its first pixel."""
    angle = random.uniform(0, 360)
    return image.rotate(angle, Image.Resampling.BICUBIC, fillcolor=image.getpixel((0, 0)))


def mirrored(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(image)


# Each copy is then saved as JPEG of quality 60.
CHANGES: dict[str, list[Change]] = {
    "JPEG 60": [],
    "Shrunken": [shrunken],
    "Cut": [cut],
    "Quarter turns": [quarter_turned],
    "Mirrored": [mirrored],
    "All of those": [cut, shrunken, quarter_turned, mirrored],
    "Any angle": [turned],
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
        for row in itertools.islice(rows, _EACH):
            image = Image.open(files[row]).convert("RGB")
            for change in changes:
                image = change(image, random)
            image.save(folder / f"{row}-copy.jpg", quality=60)
            planted[title].add(Pair([names[row], f"{row}-copy.jpg"]))
    return planted


def ours(data: Path, ids: list[str]) -> dict[str, Any]:
    """The features only say which images to read, so no model is needed."""
    from tf_equivariant import duplicates

    return duplicates({"features": np.zeros((len(ids), 1)), "ids": ids}, data=data)


def by_hash(folder: Path, ids: list[str], planted: set[Pair]) -> list[list[str]]:
    """Pairs images by pHash, at the best of their quarter turns and mirror images.

    It is given the distance that has the best F1 on these very pairs.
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


def accuracy(source: Path, folder: Path) -> list[list[str]]:
    planted, random = plant(source, folder), np.random.default_rng(0)
    ids = sorted(path.name for path in folder.iterdir())
    blanks = [f"blank-{number}.png" for number in range(_BLANKS)]
    for name in blanks:
        levels = random.choice([0, 125, 251]) + random.integers(
            random.choice([1, 5]), size=(64, 64)
        )
        Image.fromarray(levels.astype(np.uint8)).save(folder / name)
    groups, again = (ours(folder, each)["groups"] for each in (ids, ids + blanks))
    return [
        [source.name, *scores(groups, planted), "the same" if again == groups else "others"],
        ["pHash", *scores(by_hash(folder, ids, set().union(*planted.values())), planted), ""],
    ]


def seconds(sources: list[Path], count: int, folder: Path) -> list[str]:
    """Times it on mosaics of four of the sets' images, a hundredth of them mirrored copies."""
    files = [file for source in sources for file in sorted(source.glob("*/*"))]
    tiles = np.array([Image.open(file).convert("L").resize((16, 16)) for file in files])
    chosen = tiles[np.random.default_rng(0).integers(len(tiles), size=(count, 2, 2))]
    images, copies = chosen.swapaxes(2, 3).reshape(count, 32, 32), count // 100
    images[-copies:] = images[:copies, :, ::-1]
    np.savez(folder / "mosaics.npz", images=images)
    ids, start = list(map(str, range(count))), time.perf_counter()
    groups = ours(folder / "mosaics.npz", ids)["groups"]
    spent = time.perf_counter() - start
    planted = {"": set(map(Pair, zip(ids[:copies], ids[-copies:], strict=True)))}
    return [f"{count:,}", f"{spent:.1f}", *scores(groups, planted)]


def main() -> None:
    parser = Parser("python -m benchmarks.duplicates", description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="folders with a folder for each class")
    parser.add_argument("--time", nargs="+", type=int, metavar="N", help="time N images instead")
    arguments = parser.parse_args()
    prepare_tensorflow()
    lines = []
    for each in arguments.time or arguments.sets:
        with tempfile.TemporaryDirectory() as folder:
            if arguments.time:
                lines.append(seconds(arguments.sets, each, Path(folder)))
            else:
                lines += accuracy(each, Path(folder))
        print("Done:", *lines[-1 if arguments.time else -2], file=sys.stderr)
    timed = ["Images", "Seconds", "Recall", "Precision"]
    scored = ["%", *CHANGES, "Precision", "Groups, with blank frames"]
    print(markdown(timed if arguments.time else scored, lines))


if __name__ == "__main__":
    with console():
        main()
