"""The `align` and `register` verbs."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run
from tf_equivariant.commands.flags import EVERY_SPLIT, add_settings, given_settings
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.errors import counted
from tf_equivariant.core.settings import DataSettings, checked

_MOTION_HELP = "translation, rigid, similarity, affine or homography [%(default)s]"


def align(parser: ArgumentParser) -> Run:
    """Find the motion from one image, or from each in a folder, to another."""
    parser.add_argument("model", help=f"an aligner: {MODEL_HELP}")
    parser.add_argument("source", type=Path, help="an image, or a folder of frames")
    parser.add_argument("target", type=Path, help="the reference image")
    for name, shows in ("warped", "the source, moved, if confident"), ("overlay", "both images"):
        text = f"also draw {shows}; for frames, give a folder"
        parser.add_argument(f"--{name}", type=Path, metavar="NAME.png", help=text)
    parser.add_argument("--motion", default="homography", metavar="X", help=_MOTION_HELP)
    add_settings(parser, EVERY_SPLIT, ["intensity_range"])

    def run(arguments: Namespace) -> Outcome:
        data = checked(DataSettings, given_settings(arguments, ["intensity_range"]))
        options = {name: getattr(arguments, name) for name in ("warped", "overlay", "motion")}
        options["intensity_range"] = data.intensity_range
        prepare_tensorflow(batches=False, keras=False)
        from tf_equivariant.registration import align as alignment

        given = arguments.model, arguments.source, arguments.target
        if arguments.source.is_dir():
            found = alignment.align_frames(*given, **options)
            lines = [f"{frame['id']}: {' '.join(_lines(frame))}" for frame in found["frames"]]
            count = sum(frame["confident"] for frame in found["frames"])
            return found, [*lines, f"Confident of {count:,} of {counted(len(lines), 'frame')}"]
        found = alignment.align(*given, **options)
        return found, _lines(found)

    return run


def register(parser: ArgumentParser) -> Run:
    """Take the drift out of a stack, a folder of frames or a video."""
    add = parser.add_argument
    add("stack", type=Path, help="a file of many frames, a folder, or a video")
    add("--out", type=Path, metavar="OUT.tif", help="write the frames, moved")
    add("--table", type=Path, metavar="T.csv", help="write each frame's motion")
    add("--plot", type=Path, metavar="T.png", help="draw the drift [beside the table]")
    add("--motion", default="translation", metavar="X", help=_MOTION_HELP)
    add("--reference", default="first", metavar="X", help="first, previous, mean or a file [first]")
    add("--channel", type=int, metavar="I", help="estimate on this one, counted from 0 [all]")
    add("--crop", action="store_true", help="keep only the area that every frame shows")
    add("--model", help=f"an aligner, for large turns and zooms: {MODEL_HELP}")

    def run(arguments: Namespace) -> Outcome:
        names = "out", "table", "plot", "motion", "reference", "channel", "crop", "model"
        options = {name: getattr(arguments, name) for name in names}
        prepare_tensorflow(batches=False, keras=False)
        from tf_equivariant.registration import register as stacks

        found = stacks.register(arguments.stack, **options)
        return found, _summary(found["frames"], options)

    return run


def _summary(frames: list[dict[str, Any]], options: dict[str, Any]) -> list[str]:
    failed = [frame["id"] for frame in frames if not frame["confident"]]
    reach = max((math.hypot(x["x"], x["y"]) for x in frames if x["confident"]), default=0)
    count = f"{len(frames) - len(failed):,} of {counted(len(frames), 'frame')}"
    lines = [f"Registered {count}; the largest shift is {reach:.2f} px."]
    if failed:
        more = f" and {len(failed) - 5:,} more" if failed[5:] else ""
        lines += [f"Failed, and moved as the frame before: {', '.join(failed[:5])}{more}."]
    if 4 * len(failed) > len(frames):
        lines += ["Try a freer --motion; --reference previous if the scene changes; or a --model."]
    written = [str(options[name]) for name in ("out", "table", "plot") if options[name]]
    if options["table"] and not options["plot"]:
        written.append(str(options["table"].with_suffix(".png")))
    return [*lines, f"Wrote {', '.join(written) or 'nothing; give --out or --table'}."]


def _lines(found: dict[str, Any]) -> list[str]:
    if not found["confident"]:
        return [f"Not confident ({found['confidence']:.2f}): no motion fits, or more than one does"]
    rows = [", ".join(f"{entry:.8g}" for entry in row) for row in found["matrix"]]
    verdict = f"Confident ({found['confidence']:.2f}). From the source's pixels to the target's:"
    return [verdict, f"[[{rows[0]}],", f" [{rows[1]}],", f" [{rows[2]}]]"]


VERBS = (align, register)
