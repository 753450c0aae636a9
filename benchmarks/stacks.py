"""Compares `register` with pystackreg and scikit-image, on drifting stacks with shot noise."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from pystackreg import StackReg
from scipy import ndimage
from skimage import data, registration

from benchmarks.tables import markdown
from tf_equivariant import Model, load, register
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.registration.motions import centre, moved, similarity

_SIDE = 256  # in pixels
_FRAMES = 30
_PHOTONS = 200  # at the brightest pixel, as in dim fluorescence imaging
_OFFSET = 100  # the camera's black level, in counts
_MIDDLE = centre((_SIDE, _SIDE))
_CORNERS = _MIDDLE * np.array([[0, 0], [2, 0], [2, 2], [0, 2]])
# From frames [T, H, W, 2] to each one's matrix to the first, and the frames so moved.
Contender = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def scenes() -> dict[str, np.ndarray]:
    """Returns two channels [512, 512, 2] of each, in 0–1."""
    points = np.random.default_rng(0).random((512, 512, 2)) < 0.002
    beads = ndimage.gaussian_filter(points.astype(float), 1.5, axes=(0, 1))
    tissue = 1 - data.immunohistochemistry()[..., [0, 2]] / 255
    return {"Tissue": tissue / tissue.max(), "Beads": beads / beads.max()}


def filmed(scene: np.ndarray, count: int, angle: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint16 frames [T, H, W, 2] of a random walk, and their true matrices [T, 3, 3].

    The scene also rotates steadily, by `angle` degrees in all.
    """
    random = np.random.default_rng(seed)
    shifts = np.cumsum(random.normal(0, 0.7, (count, 2)), 0)
    poses = zip(shifts - shifts[0], np.linspace(0, angle, count), strict=True)
    true = np.array([similarity(_MIDDLE + at, by) @ similarity(-_MIDDLE) for at, by in poses])
    pixels = np.indices((_SIDE, _SIDE)).transpose(1, 2, 0)[..., ::-1]
    # No contender interpolates with splines of this order, so none is favoured.
    splines = [ndimage.spline_filter(scene[..., channel], 5) for channel in range(2)]
    frames = np.empty((count, _SIDE, _SIDE, 2), np.uint16)
    for frame, matrix in zip(frames, true, strict=True):
        places = moved(matrix, pixels).transpose(2, 0, 1)[::-1] + _SIDE / 2
        light = [ndimage.map_coordinates(x, places, order=5, prefilter=False) for x in splines]
        frame[:] = _OFFSET + random.poisson(_PHOTONS * np.dstack(light).clip(0) + 5)
    return frames, true


def ours(motion: str, model: Model | None = None) -> Contender:
    def run(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = register(frames, motion=motion, model=model)
        return np.array([frame["matrix"] for frame in found["frames"]]), found["registered"]

    return run


def by_stackreg(kind: int) -> Contender:
    def run(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tool = StackReg(kind)
        matrices = tool.register_stack(frames.sum(3), reference="first")
        channels = [tool.transform_stack(frames[..., channel]) for channel in range(2)]
        return np.linalg.inv(matrices), np.stack(channels, -1)

    return run


def by_correlation(normalization: str | None) -> Contender:
    def run(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums, options = frames.sum(3), {"upsample_factor": 100, "normalization": normalization}
        shifts = [registration.phase_cross_correlation(sums[0], x, **options)[0] for x in sums]
        channels = [
            np.dstack([ndimage.shift(frame[..., channel], shift) for channel in range(2)])
            for frame, shift in zip(frames, shifts, strict=True)
        ]
        return np.array([similarity(shift[::-1]) for shift in shifts]), np.array(channels)

    return run


def cell(contender: Contender, stacks: list[tuple[np.ndarray, np.ndarray]]) -> str:
    """Returns the mean error at the corners, and the time to estimate and move one frame."""
    errors, seconds = [], []
    for frames, true in stacks:
        began = time.perf_counter()
        found, _ = contender(frames)
        seconds.append((time.perf_counter() - began) / len(frames))
        for first, second in zip(found[1:], true[1:], strict=True):
            errors.append(np.linalg.norm(moved(first, _CORNERS) - moved(second, _CORNERS), axis=1))
    return f"{np.mean(errors):.3f} px, {1_000 * np.median(seconds):.0f} ms"


def command(*words: object) -> str:
    """Runs a verb in a process of its own; returns its peak resident memory and its time."""
    # The process reports its own peak, since `run_module` would report this larger process's.
    program = (
        "from tf_equivariant.commands import main; main(); print(open('/proc/self/status').read())"
    )
    began = time.perf_counter()
    text = subprocess.check_output([sys.executable, "-c", program, *map(str, words)], text=True)
    peak = int(text.split("VmHWM:")[1].split()[0]) / 1024
    return f"{peak:.0f} MB, {time.perf_counter() - began:.1f} s"


def main() -> None:
    parser = Parser("python -m benchmarks.stacks", description=__doc__)
    parser.add_argument("--model", help="an aligner, for stacks that rotate far between frames")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    rigid = {"register": ours("rigid"), "pystackreg": by_stackreg(StackReg.RIGID_BODY)}
    trials = {
        ("Drift", 0): {
            "register": ours("translation"),
            "pystackreg": by_stackreg(StackReg.TRANSLATION),
            "phase correlation": by_correlation("phase"),
            "plain correlation": by_correlation(None),
        },
        ("Drift, and 10° of rotation in all", 10): rigid,
    }
    if arguments.model:
        prepare_tensorflow(batches=False)
        with_model = ours("rigid", load(arguments.model))
        trials["Drift, and 100° a frame", 100 * (_FRAMES - 1)] = {"register --model": with_model}
    rows, shown = [], scenes()
    for (title, angle), contenders in trials.items():
        stacks = [
            [filmed(scene, _FRAMES, angle, seed) for seed in range(arguments.seeds)]
            for scene in shown.values()
        ]
        for name, contender in contenders.items():
            rows.append([title, name, *(cell(contender, each) for each in stacks)])
    print(markdown(["Motion", "Tool", *shown], rows), end="\n\n")

    frames, _ = filmed(shown["Tissue"], _FRAMES, 0, 0)
    with tempfile.TemporaryDirectory() as name:
        stack, out, table = (Path(name, each) for each in ("in.tif", "out.tif", "drift.csv"))
        for times in 1, 10:
            values = np.tile(frames.transpose(0, 3, 1, 2), (times, 1, 1, 1))
            tifffile.imwrite(stack, values, imagej=True, metadata={"axes": "TCYX"})
            cost = command("register", stack, "--out", out, "--table", table)
            print(f"The command, on {len(values)} frames: {cost}")


if __name__ == "__main__":
    with console():
        main()
