"""Finds defects in images of surfaces without labels, by the most novel tile of each image.

It gives the AUROC of that tile's novelty, and how often the tile overlaps the defect's mask. The
baseline's tile is the one whose centre is nearest to its most distant patch.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.field_scores import untrained_features
from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.storage import read_arrays
from tf_equivariant.data.regions.boxes import frames_of
from tf_equivariant.data.regions.canvas import window_of
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.files import read_features
from tf_equivariant.features.novelty import Novelty

# For each image: its score, and the box of its most suspect tile.
Verdicts = dict[str, tuple[float, np.ndarray]]


def judge(verdicts: Verdicts, masks: Path) -> list[str]:
    files = {name: masks / f"{Path(name).stem}.png" for name in verdicts}
    defects = {
        k: np.asarray(Image.open(v).convert("L")) > 127 for k, v in files.items() if v.exists()
    }
    area = roc_auc_score([name in defects for name in verdicts], [x for x, _ in verdicts.values()])
    hits = sum(mask[window_of(verdicts[name][1])].any() for name, mask in defects.items())
    return [f"{area:.3f}", f"{hits} of {len(defects)}"]


def main() -> None:
    parser = Parser("python -m benchmarks.regions.defects", description=__doc__)
    parser.add_argument("set", type=Path, help="has the folders images and masks")
    parser.add_argument("--tiles", type=int, default=128)
    parser.add_argument("--out", type=Path, default=Path("runs/defects"))
    arguments = parser.parse_args()
    images, out = arguments.set / "images", arguments.out
    run_module("tf_equivariant", "explore", images, "--tiles", arguments.tiles, "--out", out)
    if not (out / "patches.npz").exists():
        run_module("benchmarks.regions.patches", images, out / "patches.npz")
    prepare_tensorflow()
    found, partition = read_features(out / "features.npz"), Partition.read(out / "clusters.npz")
    untrained = untrained_features(out / "run")
    novelties = {
        "`explore`": partition.place(found.values, found.patch_novelty).novelty,
        "Its tiles' features alone": partition.place(found.values).novelty,
        "Its own encoder, untrained": Novelty.fit(untrained)(untrained),
    }

    assert found.catalog.regions is not None
    boxes, frames, results = found.catalog.regions.boxes, frames_of(found.catalog.ids), {}
    for name, novelty in novelties.items():
        results[name] = {frames[row]: (novelty[row], boxes[row]) for row in np.argsort(novelty)}
    patches = read_arrays(out / "patches.npz")
    for at, layer in enumerate(patches["layers"]):
        verdicts = results[f"Nearest neighbours of DINOv2's patches, layer {layer}"] = {}
        for file, score, centre in zip(
            patches["files"], patches["scores"], patches["centres"], strict=True
        ):
            own = boxes[frames == file]
            distances = np.abs(own[:, :2] + own[:, 2:] / 2 - centre[at]).max(1)
            verdicts[file] = score[at], own[distances.argmin()]
    lines = [[name, *judge(each, arguments.set / "masks")] for name, each in results.items()]
    print(markdown(["", "AUROC", "The tile is on the defect"], lines))


if __name__ == "__main__":
    with console():
        main()
