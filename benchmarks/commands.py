"""Times whole commands, as multiples of `import tensorflow`. Run nothing else meanwhile."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.data.layout import image_files

IMPORT = "import tensorflow"


def seconds(folder: str, *words: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def commands(data: Path, home: Path) -> dict[str, list[object]]:
    verb, model, features = ["-m", "tf_equivariant"], home / "model", home / "features.npz"
    return {
        IMPORT: ["-c", IMPORT],
        "--help": [*verb, "--help"],
        "search, one query": [*verb, "search", features, model, data / image_files(data)[0]],
        "cluster, with its report": [*verb, "cluster", features, "--out", "clusters"],
        "embed, once decoded": [*verb, "embed", model, "--data", data, "--out", "again.npz"],
        "inspect": [*verb, "inspect", data],
        "trainers.aetv2 --steps 1": ["-m", "trainers.aetv2", "--steps", 1],
    }


def main() -> None:
    parser = Parser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of about 2,000 images")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives their medians")
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    # The import is timed as a user's shell would run it.
    for name in [name for name in os.environ if name.startswith(("TF_", "KERAS_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as home:
        os.environ["TF_EQUIVARIANT_CACHE"] = home
        seconds(
            home, "-m", "trainers.aetv2", "--data", data, "--steps", 20, "--export-dir", "model"
        )
        seconds(
            home, "-m", "tf_equivariant", "embed", "model", "--data", data, "--out", "features.npz"
        )
        timed = commands(data, Path(home))
        found: dict[str, list[float]] = {name: [] for name in timed}
        for _ in range(max(arguments.rounds, 1)):
            with tempfile.TemporaryDirectory() as folder:
                for name, words in timed.items():
                    found[name].append(seconds(folder, *words))
    medians = {name: statistics.median(times) for name, times in found.items()}
    rows = [[k, f"{v:.1f}", f"{v / medians[IMPORT]:.2f}"] for k, v in medians.items()]
    print(markdown(["", "Seconds", "As a multiple of the import"], rows))


if __name__ == "__main__":
    with console():
        main()
