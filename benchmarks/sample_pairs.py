"""Draws an aligner's and SIFT's overlays of OpenCV's sample pairs.

Most have no ground truth, so a homography is scored by its inliers among SIFT's matches, which
favours SIFT.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.alignment import matched
from benchmarks.real_pairs import BY_SIFT, SIFT
from benchmarks.tables import markdown
from tf_equivariant import align, load, load_image
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.registration.align import overlaid
from tf_equivariant.registration.motions import moved

_NEAR = 3  # the largest reprojection error of an inlier, in pixels
_PAIRS = {
    "Wall": ("graf1.png", "graf3.png"),
    "Box": ("box.png", "box_in_scene.png"),
    "Video": ("basketball1.png", "basketball2.png"),
    "Street": ("leuvenA.jpg", "leuvenB.jpg"),
    "Books": ("left.jpg", "right.jpg"),
    "Aerial": ("aero1.jpg", "aero3.jpg"),
}


def main() -> None:
    parser = Parser("python -m benchmarks.sample_pairs", description=__doc__)
    parser.add_argument("model", help="an export of trainers.aligner")
    parser.add_argument("--data", type=Path, required=True, help="OpenCV's samples/data")
    parser.add_argument("--picture", type=Path, required=True, help="to write")
    arguments = parser.parse_args()
    prepare_tensorflow(batches=False)
    model, rows = load(arguments.model), []
    figure = Figure((11, 2.25 * len(_PAIRS)), layout="constrained")
    for (name, files), axes in zip(_PAIRS.items(), figure.subplots(len(_PAIRS), 4), strict=True):
        source, target = (load_image(arguments.data / file) for file in files)
        found = align(model, source, target)
        matrices = np.array(found["matrix"]), BY_SIFT(source, target)[0]
        before, after = matched(SIFT, source, target)
        misses = (np.linalg.norm(moved(matrix, before) - after, axis=1) for matrix in matrices)
        confidence = f"{found['confidence']:.2f}"
        rows.append([name, confidence, *(str((each < _NEAR).sum()) for each in misses)])
        verdict = f"Ours: {'' if found['confident'] else 'not '}confident ({confidence})"
        shown = source, target, *(overlaid(source, target, matrix) for matrix in matrices)
        for each, title, image in zip(axes, (name, "Target", verdict, "SIFT"), shown, strict=True):
            each.imshow(image)
            each.set_title(title, fontsize=11)
            each.set_axis_off()
    figure.savefig(arguments.picture, dpi=96)
    print(markdown(["", "Confidence", f"Matches within {_NEAR} px: ours", "SIFT's"], rows))


if __name__ == "__main__":
    with console():
        main()
