"""The verbs that register images: to one another, or to a canonical pose."""

import math
from pathlib import Path
from typing import Any

import tf_equivariant
from tf_equivariant.commands import flags
from tf_equivariant.commands.console import Outcome, skipped_note
from tf_equivariant.commands.flags import MODEL_HELP, argument, switch, verb
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.errors import counted
from tf_equivariant.core.settings import DataSettings, checked

_MOTION_HELP = "translation, rigid, similarity, affine or homography"
_FRAMES = "; for frames, give a folder"
# The summary names this many failed frames; the table has them all.
_MOST_LISTED = 5
# If a larger share of the frames fails, the settings are the likely cause, and advice is given.
_TOLERATED_FAILURES = 0.25


@verb(
    argument("model", "MODEL", f"an aligner: {MODEL_HELP}"),
    argument("source", "SOURCE", "an image, or a folder of frames", type=Path),
    argument("target", "TARGET", "the reference image", type=Path),
    argument("--warped", "NAME.png", f"draw the warped source, if confident{_FRAMES}", type=Path),
    argument("--overlay", "NAME.png", f"draw both images{_FRAMES}", type=Path),
    argument("--motion", "MOTION", _MOTION_HELP, default="homography"),
    flags.settings_of(flags.EVERY_SPLIT, ["intensity_range"]),
)
def align(model: str, source: Path, target: Path, **given: Any) -> Outcome:
    """Estimate the transformation from one image to another."""
    limits = {"intensity_range": given.get("intensity_range")}
    given["intensity_range"] = checked(DataSettings, limits).intensity_range
    prepare_tensorflow(batches=False, keras=False)
    from tf_equivariant.registration.align import align, align_frames

    if not source.is_dir():
        found = align(model, source, target, **given)
        return found, _alignment_lines(found)
    found = align_frames(model, source, target, **given)
    lines = [f"{frame['id']}: {' '.join(_alignment_lines(frame))}" for frame in found["frames"]]
    count = sum(frame["confident"] for frame in found["frames"])
    return found, [*lines, f"Aligned {count:,} of {counted(len(lines), 'frame')}"]


@verb(
    argument("stack", "STACK", "a file of many frames, a folder, or a video", type=Path),
    argument("--out", "NAME.tif", "write the registered frames", type=Path),
    argument("--table", "NAME.csv", "write each frame's motion", type=Path),
    argument("--plot", "NAME.png", "draw the drift [beside the table]", type=Path),
    argument("--motion", "MOTION", _MOTION_HELP, default="translation"),
    argument("--reference", "REFERENCE", "first, previous, mean or an image file", default="first"),
    argument("--channel", "N", "measure on this channel, counted from 0 [all]", type=int),
    switch("--crop", "keep only the area that every frame shows"),
    argument("--model", "MODEL", f"an aligner, for large rotations and zooms: {MODEL_HELP}"),
)
def register(out: Path | None, table: Path | None, plot: Path | None, **given: Any) -> Outcome:
    """Correct the drift in a stack, a folder of frames or a video."""
    prepare_tensorflow(batches=False, keras=False)
    found = tf_equivariant.register(out=out, table=table, plot=plot, **given)
    files = out, table, plot or (table and table.with_suffix(".png"))
    written = ", ".join(str(file) for file in files if file) or "nothing; give --out or --table"
    return found, [*_drift_lines(found["frames"]), f"Wrote {written}."]


@verb(
    flags.model_and_data("split", model_help=f"a posefree model: {MODEL_HELP}"),
    argument("--out", "DIR", "for poses.csv and the images", required=True),
    flags.TIMEOUT,
)
def upright(model: str, timeout: float, **given: Any) -> Outcome:
    """Centre each object, and rotate it to a canonical pose."""
    from tf_equivariant.data.loading import source_kind
    from tf_equivariant.exports.model import loaded

    # A missing model or missing images are refused before TensorFlow loads.
    opened = loaded(model, timeout)
    source_kind(given["data"])
    done = tf_equivariant.upright(opened, **given)
    line = (
        f"Wrote poses.csv and {counted(done['images'], 'image')} in {done['out']}; "
        f"{counted(done['unsure'], 'pose has', 'poses have')} low confidence"
    )
    return done, [line + skipped_note(done)]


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
