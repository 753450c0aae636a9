"""Measures the peak memory of training and of `embed` as a data set grows."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from tf_equivariant.commands.console import Parser, console


def measured(*words: object) -> str:
    """Runs a module in a process of its own; returns its peak resident memory and its time."""
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed")
    return f"{usage.ru_maxrss / 1024:,.0f} MB, {time.monotonic() - began:.0f} s"


def fill(folder: Path, originals: list[Path], count: int) -> Path:
    """Makes a folder of `count` images, as links. Each is decoded and cached on its own."""
    for index, original in zip(range(count), itertools.cycle(originals)):
        link = folder / "all" / f"{index // 10_000:03d}" / f"{index:07d}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(original.resolve())
    return folder


def main() -> None:
    from sklearn.datasets import load_sample_image

    parser = Parser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--small", type=Path, required=True, help="a folder of small JPEG files")
    parser.add_argument("--counts", type=int, nargs="+", default=[60_000, 600_000])
    parser.add_argument("--photographs", type=int, default=300, help="of 4000×3000 pixels")
    arguments = parser.parse_args()

    print("| Data | Training, with decoding | `embed` |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["TF_EQUIVARIANT_CACHE"] = str(scratch / "cache")
        large = [scratch / "china.jpg", scratch / "flower.jpg"]
        for path in large:
            Image.fromarray(load_sample_image(path.name)).resize((4_000, 3_000)).save(path)
        small = sorted(arguments.small.rglob("*.jpg"))
        sets = {f"{count:,} small images": (small, count) for count in arguments.counts}
        sets[f"{arguments.photographs} photographs"] = large, arguments.photographs
        for title, (originals, count) in sets.items():
            data, run = fill(scratch / title, originals, count), scratch / f"{title} run"
            places = "--run-dir", run, "--export-dir", run / "export"
            training = measured("trainers.aetv2", "--data", data, "--steps", 30, *places)
            out = "--out", run / "features.npz"
            embedding = measured("tf_equivariant", "embed", run / "export", "--data", data, *out)
            out[1].unlink()
            print(f"| {title} | {training} | {embedding} |", flush=True)


if __name__ == "__main__":
    with console():
        main()
