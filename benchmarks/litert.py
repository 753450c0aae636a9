"""Compares an export with its LiteRT models: agreement, size, time for one image, and kNN accuracy.

PyTorch's rows are the default backbone on 32 px images, so give an export of AETv2's `fast` at that
size. Run nothing else meanwhile.
"""

import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.speed.isolation import alone
from benchmarks.speed.timing import seconds_a_call
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import DataSettings

Encode = Callable[[np.ndarray], np.ndarray]
SECONDS = 2.0  # of each timing
ROUNDS = 3


def interpreter(path: Path) -> Encode:
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(path), num_threads=os.cpu_count()).get_signature_runner()
    return lambda images: np.concatenate([run(images=each[None])["features"] for each in images])


def main() -> None:
    parser = Parser("python -m benchmarks.litert", description=__doc__)
    parser.add_argument("model", help="an export")
    parser.add_argument("--data", required=True, help="with labels, and train and test splits")
    arguments = parser.parse_args()
    prepare_tensorflow()
    from tf_equivariant import evaluate, export_litert, load
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.features.files import Features

    model = load(arguments.model)
    dataset = load_dataset(DataSettings(arguments.data, "all"), model.manifest.image)
    files = [path for path in Path(str(model.location)).rglob("*") if path.is_file()]
    encoders: dict[str, Encode] = {"SavedModel": model.encode_prepared}
    sizes = {"SavedModel": sum(path.stat().st_size for path in files)}
    with tempfile.TemporaryDirectory() as folder:
        for name, int8 in ("LiteRT, float32", False), ("LiteRT, int8", True):
            path = Path(folder, f"{int8}.tflite")
            sizes[name] = export_litert(model, path, int8)["bytes"]
            encoders[name] = interpreter(path)

        # The contenders take turns, so that a drift in the machine's speed reaches all alike.
        image, rounds = dataset.read(slice(1)), []
        for _ in range(ROUNDS):
            calls = {name: functools.partial(each, image) for name, each in encoders.items()}
            ours = {name: 1_000 * seconds_a_call(call, SECONDS) for name, call in calls.items()}
            theirs = alone("in_torch", "one_image", SECONDS)
            rounds.append(ours | {f"PyTorch, {name}": time for name, time in theirs.items()})
        features = {
            name: np.concatenate(list(map(encode, dataset.batches())))
            for name, encode in encoders.items()
        }

    def line(name: str) -> list[str]:
        time = f"{statistics.median(each[name] for each in rounds):.2f}"
        if name not in features:
            return [name, time, "", "", ""]
        difference = np.abs(features[name] - features["SavedModel"]).max()
        knn = evaluate("knn", Features(features[name], dataset.catalog))["accuracy"]
        return [name, time, f"{sizes[name] / 1e6:.1f}", f"{difference:.1g}", f"{100 * knn:.1f}"]

    headings = ["", "One image, ms", "MB", "Largest difference in a feature", "kNN, %"]
    print(markdown(headings, map(line, rounds[0])))


if __name__ == "__main__":
    with console():
        main()
