"""Measures the peak memory of `embed` on a huge tiled TIFF, and on 40 and 400 frames.

The model is what `explore` makes of the 40 frames: DINOv2, which also scores their patches.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from benchmarks.processes import Cost, run_module
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console

SIDE, STORED_TILE, TILE, FRAMES = 20_000, 512, 512, 40


def textures(count: int, side: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for _ in range(count):
        coarse = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
        yield np.asarray(coarse.resize((side, side), Image.Resampling.BILINEAR))


def _figures(cost: Cost) -> list[str]:
    return [f"{cost.seconds:.0f}", f"{cost.megabytes:,.0f}"]


def main() -> None:
    Parser("python -m benchmarks.regions.memory", description=__doc__).parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as name:
        os.environ["TF_EQUIVARIANT_CACHE"], folder = name, Path(name)
        tiles = textures((-(-SIDE // STORED_TILE)) ** 2, STORED_TILE)
        form = {"shape": (SIDE, SIDE, 3), "dtype": "uint8", "tile": (STORED_TILE, STORED_TILE)}
        tifffile.imwrite(folder / "slide.tif", tiles, compression="jpeg", **form)  # type: ignore[arg-type]
        sets = {f"One TIFF of {SIDE:,} × {SIDE:,}": folder / "slide.tif"}
        for count in FRAMES, 10 * FRAMES:
            (data := folder / str(count)).mkdir()
            for number, frame in enumerate(textures(count, 2 * TILE)):
                Image.fromarray(frame).save(data / f"{number}.jpg")
            sets[f"{count} frames of {2 * TILE:,} × {2 * TILE:,}"] = data
        flags = "--tiles", TILE, "--out", folder / "explored"
        cost = run_module("tf_equivariant", "explore", folder / str(FRAMES), *flags)
        lines.append([f"`explore`, {FRAMES} frames", "", *_figures(cost)])
        os.environ["TF_EQUIVARIANT_CACHE"] = str(folder / "empty-cache")
        for title, data in sets.items():
            model, out = folder / "explored" / "model", folder / f"{data.stem}.npz"
            cost = run_module("tf_equivariant", "embed", model, "--data", data, "--out", out)
            with np.load(out) as arrays:
                lines.append([title, f"{len(arrays['patch_novelty']):,}", *_figures(cost)])
    print(markdown(["", "Tiles", "Seconds", "Peak MB"], lines))


if __name__ == "__main__":
    with console():
        main()
