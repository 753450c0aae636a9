"""The `align` verb."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run, start_tensorflow
from tf_equivariant.commands.flags import EVERY_SPLIT, add_settings, given_settings
from tf_equivariant.settings import DataSettings, checked


def align(parser: ArgumentParser) -> Run:
    """Find the homography from one image, or from each in a folder, to another."""
    parser.add_argument("model", help=f"an aligner: {MODEL_HELP}")
    parser.add_argument("source", type=Path, help="an image, or a folder of frames")
    parser.add_argument("target", type=Path, help="the reference image")
    for name, shows in ("warped", "the source, moved, if confident"), ("overlay", "both images"):
        text = f"also draw {shows}; for frames, give a folder"
        parser.add_argument(f"--{name}", type=Path, metavar="NAME.png", help=text)
    add_settings(parser, EVERY_SPLIT, ["intensity_range"])

    def run(arguments: Namespace) -> Outcome:
        data = checked(DataSettings, given_settings(arguments, ["intensity_range"]))
        options = {name: getattr(arguments, name) for name in ("warped", "overlay")}
        options["intensity_range"] = data.intensity_range
        start_tensorflow()
        from tf_equivariant.analysis import alignment

        given = arguments.model, arguments.source, arguments.target
        if arguments.source.is_dir():
            found = alignment.align_frames(*given, **options)
            lines = [f"{frame['id']}: {' '.join(_lines(frame))}" for frame in found["frames"]]
            count = sum(frame["confident"] for frame in found["frames"])
            return found, [*lines, f"Confident of {count:,} of {len(lines):,} frames"]
        found = alignment.align(*given, **options)
        return found, _lines(found)

    return run


def _lines(found: dict[str, Any]) -> list[str]:
    if not found["confident"]:
        return [f"Not confident ({found['confidence']:.2f}): no homography was found that fits"]
    rows = [", ".join(f"{entry:.8g}" for entry in row) for row in found["matrix"]]
    verdict = f"Confident ({found['confidence']:.2f}). From the source's pixels to the target's:"
    return [verdict, f"[[{rows[0]}],", f" [{rows[1]}],", f" [{rows[2]}]]"]


VERBS = (align,)
