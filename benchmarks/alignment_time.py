"""Times `align` from the command line and from Python, and on pairs that have no match."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant import align, load
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow

_FRAMES = 21


def seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def main() -> None:
    parser = Parser("python -m benchmarks.alignment_time", description=__doc__)
    parser.add_argument("model", help="an export of trainers.aligner")
    parser.add_argument("untrained", help="one from --steps 0, for the pairs that do not match")
    arguments = parser.parse_args()
    prepare_tensorflow(batches=False)
    with tempfile.TemporaryDirectory() as name:
        folder, scene = Path(name), data.retina()
        frames = [folder / f"{number}.png" for number in range(_FRAMES)]
        for number, path in enumerate(frames):
            Image.fromarray(scene[400 + number :, 400 + 3 * number :][:480, :640]).save(path)
        one_pair, every_frame = (
            run_module("tf_equivariant", "align", arguments.model, source, frames[0]).seconds
            for source in (frames[1], folder)
        )
        times = {
            "The command, on one pair": one_pair,
            "Each further frame": (every_frame - one_pair) / (_FRAMES - 1),
        }

        model, untrained = load(arguments.model), load(arguments.untrained)
        calls = [seconds(align, model, frame, frames[0]) for frame in frames]
        times |= {"Python's first call": calls[0], "Each further call": float(np.mean(calls[1:]))}
        noise = np.random.default_rng(0).integers(0, 256, (2, 480, 640), np.uint8)
        align(untrained, *noise)
        times["A blank pair, untrained"] = seconds(align, untrained, *0 * noise)
        times["A pair of noise, untrained"] = seconds(align, untrained, *noise)
    print(markdown(["640×480", "Seconds"], [(name, f"{x:.2f}") for name, x in times.items()]))


if __name__ == "__main__":
    with console():
        main()
