"""Measures recall at 1 on changed copies of stored images, beside a perceptual hash."""

import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console, start_tensorflow


def recompressed(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=30)
    return Image.open(buffer)


def resized(image: Image.Image) -> Image.Image:
    return image.resize((round(0.6 * image.width), round(0.6 * image.height)))


def cropped(image: Image.Image) -> Image.Image:
    """Cuts a tenth from the left and from the top."""
    return image.crop((round(image.width / 10), round(image.height / 10), *image.size))


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Recompressed": recompressed,
    "Resized": resized,
    "Cropped": cropped,
    "All three": lambda image: recompressed(resized(cropped(image))),
}


def hashes(images: Sequence[Image.Image]) -> np.ndarray:
    """Returns pHash's bits as ±1, [N, 64]."""
    return np.array([imagehash.phash(image).hash.ravel() for image in images], np.float32) * 2 - 1


def main() -> None:
    parser = Parser("python -m benchmarks.near_duplicates", description=__doc__)
    parser.add_argument("models", nargs="+", help="exports, such as a trained and an untrained one")
    parser.add_argument("--data", type=Path, required=True, help="a folder of distinct images")
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--threshold", type=float, default=0.8, help="as `duplicates` takes it")
    arguments = parser.parse_args()
    start_tensorflow()
    from tf_equivariant import SearchIndex, embed, load, load_image

    indexes = {}
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            embed(name, arguments.data, f"{folder}/features.npz")
            indexes[name] = SearchIndex(f"{folder}/features.npz")
    ids = indexes[name].features.catalog.ids
    images = [Image.fromarray(load_image(arguments.data / each)) for each in ids]
    rows = np.random.default_rng(0).permutation(len(ids))[: arguments.queries]
    copies = [[change(images[row]) for row in rows] for change in CHANGES.values()]

    lines = []
    for name, index in indexes.items():
        model, cells = load(name), []
        for changed in copies:
            best = [top for (top,) in index.search(model, list(map(np.asarray, changed)), 1)]
            right = np.array([top["row"] for top in best]) == rows
            close = np.array([top["similarity"] for top in best]) >= arguments.threshold
            cells.append(f"{right.mean():.3f} ({(right & close).mean():.3f})")
        grouped = sum(map(len, index.duplicates(arguments.threshold)))
        lines.append([name, *cells, f"{grouped:,}"])
    stored = hashes(images)
    recalls = [((hashes(changed) @ stored.T).argmax(1) == rows).mean() for changed in copies]
    lines.append(["pHash", *(f"{recall:.3f}" for recall in recalls), ""])
    title = f"Recall at 1 (and share found at {arguments.threshold})"
    print(markdown([title, *CHANGES, "Stored images grouped"], lines))


if __name__ == "__main__":
    with console():
        main()
