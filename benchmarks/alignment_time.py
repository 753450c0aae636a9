"""What `align` costs from the command line and from Python, and when there is nothing to find."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from benchmarks.tables import markdown
from tf_equivariant import align, load
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow

_FRAMES = 21


def seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def command(*words: object) -> None:
    line = [sys.executable, "-m", "tf_equivariant", "align", *map(str, words)]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = Parser("python -m benchmarks.alignment_time", description=__doc__)
    parser.add_argument("model", help="an export of trainers.aligner")
    parser.add_argument("weak", help="one that has hardly trained, for the pairs that do not match")
    arguments = parser.parse_args()
    prepare_tensorflow(batches=False)
    with tempfile.TemporaryDirectory() as name:
        folder, scene = Path(name), data.retina()
        frames = [folder / f"{number}.png" for number in range(_FRAMES)]
        for number, path in enumerate(frames):
            Image.fromarray(scene[400 + number :, 400 + 3 * number :][:480, :640]).save(path)
        one, all_ = (seconds(command, arguments.model, x, frames[0]) for x in (frames[1], folder))
        times = {
            "The command, on one pair": one,
            "Each further frame": (all_ - one) / (_FRAMES - 1),
        }

        model, weak = load(arguments.model), load(arguments.weak)
        calls = [seconds(align, model, frame, frames[0]) for frame in frames]
        times |= {"Python's first call": calls[0], "Each further call": float(np.mean(calls[1:]))}
        noise = np.random.default_rng(0).integers(0, 256, (2, 480, 640), np.uint8)
        align(weak, *noise)
        times["A blank pair, with the weak model"] = seconds(align, weak, *0 * noise)
        times["A pair of noise, with the weak model"] = seconds(align, weak, *noise)
    print(markdown(["640×480", "Seconds"], [(name, f"{x:.2f}") for name, x in times.items()]))


if __name__ == "__main__":
    with console():
        main()
