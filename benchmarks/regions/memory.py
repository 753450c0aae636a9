"""Measures the peak memory of `embed` on a huge tiled TIFF, and on 40 and 400 frames."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console

SIDE, STORED_TILE, TILE, FRAMES = 20_000, 512, 256, 40


def textures(count: int, side: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for _ in range(count):
        coarse = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
        yield np.asarray(coarse.resize((side, side), Image.Resampling.BILINEAR))


def main() -> None:
    parser = Parser("python -m benchmarks.regions.memory", description=__doc__)
    parser.add_argument("model", help="an export")
    model, lines = parser.parse_args().model, []
    with tempfile.TemporaryDirectory() as name:
        os.environ["TF_EQUIVARIANT_CACHE"], folder = name, Path(name)
        tiles = textures((-(-SIDE // STORED_TILE)) ** 2, STORED_TILE)
        form = {"shape": (SIDE, SIDE, 3), "dtype": "uint8", "tile": (STORED_TILE, STORED_TILE)}
        tifffile.imwrite(folder / "slide.tif", tiles, compression="jpeg", **form)  # type: ignore[arg-type]
        sets = {f"One TIFF of {SIDE:,} × {SIDE:,}": folder / "slide.tif"}
        for count in FRAMES, 10 * FRAMES:
            (data := folder / str(count)).mkdir()
            for number, frame in enumerate(textures(count, 4 * TILE)):
                Image.fromarray(frame).save(data / f"{number}.jpg")
            sets[f"{count} frames of {4 * TILE:,} × {4 * TILE:,}"] = data
        for title, data in sets.items():
            out = folder / f"{data.stem}.npz"
            cost = run_module(
                "tf_equivariant", "embed", model, "--data", data, "--tiles", TILE, "--out", out
            )
            with np.load(out) as arrays:
                lines.append(
                    [
                        title,
                        f"{len(arrays['ids']):,}",
                        f"{cost.seconds:.0f}",
                        f"{cost.megabytes:,.0f}",
                    ]
                )
    print(markdown(["", "Tiles", "Seconds", "Peak MB"], lines))


if __name__ == "__main__":
    with console():
        main()
