"""The verbs that register images: to one another, or to a canonical pose."""

import math
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Outcome, Run, skipped_note
from tf_equivariant.commands.flags import (
    EVERY_SPLIT,
    MODEL_HELP,
    add_model_and_data,
    add_settings,
    add_timeout,
)
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.errors import counted
from tf_equivariant.core.settings import DataSettings, checked

_MOTION_HELP = "translation, rigid, similarity, affine or homography [%(default)s]"
# The summary names this many failed frames; the table has them all.
_MOST_LISTED = 5
# If a larger share of the frames fails, the settings are the likely cause, and advice is given.
_TOLERATED_FAILURES = 0.25


def align(parser: ArgumentParser) -> Run:
    """Estimate the transformation from one image to another."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"an aligner: {MODEL_HELP}")
    add("source", type=Path, metavar="SOURCE", help="an image, or a folder of frames")
    add("target", type=Path, metavar="TARGET", help="the reference image")
    for name, shows in ("warped", "the warped source, if confident"), ("overlay", "both images"):
        text = f"also draw {shows}; for frames, give a folder"
        add(f"--{name}", type=Path, metavar="NAME.png", help=text)
    add("--motion", default="homography", help=_MOTION_HELP)
    add_settings(parser, EVERY_SPLIT, ["intensity_range"])

    def run(model: str, source: Path, target: Path, **flags: Any) -> Outcome:
        given = {"intensity_range": flags.get("intensity_range")}
        flags["intensity_range"] = checked(DataSettings, given).intensity_range
        prepare_tensorflow(batches=False, keras=False)
        from tf_equivariant.registration.align import align, align_frames

        if not source.is_dir():
            found = align(model, source, target, **flags)
            return found, _alignment_lines(found)
        found = align_frames(model, source, target, **flags)
        lines = [f"{frame['id']}: {' '.join(_alignment_lines(frame))}" for frame in found["frames"]]
        count = sum(frame["confident"] for frame in found["frames"])
        return found, [*lines, f"Aligned {count:,} of {counted(len(lines), 'frame')}"]

    return run


def register(parser: ArgumentParser) -> Run:
    """Correct the drift in a stack, a folder of frames or a video."""
    add = parser.add_argument
    add("stack", type=Path, metavar="STACK", help="a file of many frames, a folder, or a video")
    add("--out", type=Path, metavar="NAME.tif", help="write the registered frames")
    add("--table", type=Path, metavar="NAME.csv", help="write each frame's motion")
    add("--plot", type=Path, metavar="NAME.png", help="draw the drift [beside the table]")
    add("--motion", default="translation", help=_MOTION_HELP)
    add("--reference", default="first", help="first, previous, mean or an image file [first]")
    add("--channel", type=int, metavar="N", help="measure on this channel, counted from 0 [all]")
    add("--crop", action="store_true", help="keep only the area that every frame shows")
    add("--model", help=f"an aligner, for large rotations and zooms: {MODEL_HELP}")

    def run(**flags: Any) -> Outcome:
        prepare_tensorflow(batches=False, keras=False)
        from tf_equivariant import register

        found = register(**flags)
        return found, [*_drift_lines(found["frames"]), _written_line(flags)]

    return run


def upright(parser: ArgumentParser) -> Run:
    """Centre each object, and rotate it to a canonical pose."""
    add_model_and_data(parser, "split", model_help=f"a posefree model: {MODEL_HELP}")
    parser.add_argument("--out", required=True, metavar="DIR", help="for poses.csv and the images")
    add_timeout(parser)

    def run(model: str, timeout: float, **flags: Any) -> Outcome:
        from tf_equivariant.data.loading import source_kind
        from tf_equivariant.exports.model import loaded

        # A missing model or missing images are refused before TensorFlow loads.
        opened = loaded(model, timeout)
        source_kind(flags["data"])
        from tf_equivariant import upright

        done = upright(opened, **flags)
        line = (
            f"Wrote poses.csv and {counted(done['images'], 'image')} in {done['out']}; "
            f"{counted(done['unsure'], 'pose has', 'poses have')} low confidence"
        )
        return done, [line + skipped_note(done)]

    return run


def _alignment_lines(found: dict[str, Any]) -> list[str]:
    if not found["confident"]:
        return [
            f"Not confident ({found['confidence']:.2f}): no motion fits, or more than one does; "
            "check that the images overlap, or try another --motion"
        ]
    rows = [", ".join(f"{entry:.8g}" for entry in row) for row in found["matrix"]]
    verdict = f"Confident ({found['confidence']:.2f}). From the source's pixels to the target's:"
    return [verdict, f"[[{rows[0]}],", f" [{rows[1]}],", f" [{rows[2]}]]"]


def _drift_lines(frames: list[dict[str, Any]]) -> list[str]:
    failed = [frame["id"] for frame in frames if not frame["confident"]]
    shifts = [math.hypot(frame["x"], frame["y"]) for frame in frames if frame["confident"]]
    count = f"{len(shifts):,} of {counted(len(frames), 'frame')}"
    lines = [f"Registered {count}; the largest shift is {max(shifts, default=0):.2f} px."]
    if failed:
        more = f" and {len(failed) - _MOST_LISTED:,} more" if len(failed) > _MOST_LISTED else ""
        names = ", ".join(failed[:_MOST_LISTED]) + more
        lines.append(f"These failed, and were given the previous frame's motion: {names}.")
    if len(failed) > _TOLERATED_FAILURES * len(frames):
        lines.append(
            "Try a more general --motion, --reference previous if the scene changes, "
            "or an aligner as --model."
        )
    return lines


def _written_line(flags: dict[str, Any]) -> str:
    table = flags["table"]
    files = flags["out"], table, flags["plot"] or (table and table.with_suffix(".png"))
    written = ", ".join(str(file) for file in files if file)
    return f"Wrote {written or 'nothing; give --out or --table'}."
