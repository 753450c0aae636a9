"""Fills the AETv2 paper's tables. Stop it at any time: the same command resumes."""

import argparse
import time
from pathlib import Path
from typing import Any

from benchmarks.tables import cells, markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.evaluation.probe_settings import ProbeSettings
from tf_equivariant.recipes import preset_config

ROWS = {"untrained": "Untrained", "aetv1": "AETv1", "aetv2": "AETv2", "supervised": "Supervised"}
# Each preset's tables: the flag that names the probes' data, the protocol, and the test crops.
TABLES: dict[str, dict[str, tuple[str, Any, Any]]] = {
    "paper": {"Tables 1 and 2": ("data", "classifiers", 1)},
    "imagenet": {
        "Table 3": ("data", "nonlinear", 1),
        "Table 4": ("places", "linear", 1),
        "Table 5": ("data", "linear", 1),
        "Table 5, ten crops": ("data", "linear", 10),
    },
}
TRAINING_FLAGS = ("epochs", "batch_size")


def measure(row: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns one model's probes, by table."""
    prepare_tensorflow()
    from tf_equivariant import load
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.evaluation.probes import probe
    from tf_equivariant.training.trainer import train

    folder = arguments.out / row
    record = folder / "scores.json"
    scores = read_json(record) if record.exists() else {}
    if "summary" not in scores:
        given = {name: value for name in TRAINING_FLAGS if (value := getattr(arguments, name))}
        preset = arguments.preset + "-literal" * (row == "aetv2" and arguments.literal)
        config = preset_config("aetv2" if row == "untrained" else row, preset).replace(
            **given | ({"epochs": 0} if row == "untrained" else {}),
            data=arguments.data,
            data_dir=arguments.data_dir,
            run_dir=str(folder / "run"),
            export_dir=str(folder / "export"),
        )
        scores = {"summary": train(config), "training_cpu_seconds": time.process_time()}
        write_json(record, scores)

    model = load(folder / "export")
    for title, (source, protocol, crops) in TABLES[arguments.preset].items():
        if title not in scores and (data := getattr(arguments, source)):
            settings = DataSettings(data, "all", arguments.data_dir)
            options = {"epochs": arguments.probe_epochs, "stored": arguments.stored}
            dataset = load_dataset(settings, model.manifest.image)
            scores[title] = probe(model, dataset, ProbeSettings(protocol, crops=crops, **options))
            write_json(record, scores | {"cpu_seconds": time.process_time()})
    return scores


def table(title: str, results: dict[str, dict[str, Any]]) -> str:
    """The paper gives error rates for CIFAR-10, and accuracies otherwise."""
    errors = title in TABLES["paper"]
    found = {
        row: {f"{p['layer']} {p['head']}": p["accuracy"] for p in scores[title]["probes"]}
        for row, scores in results.items()
    }
    names = list(found["supervised"])
    rows = [
        [ROWS[row], *(f"{100 * abs(errors - x[n]):.1f}" if n in x else "" for n in names)]
        for row, x in found.items()
    ]
    return markdown([f"{title}: {'error' if errors else 'accuracy'}, %", *names], rows)


def main() -> None:
    parser = Parser("python -m benchmarks.aet_tables", description=__doc__)
    parser.add_argument("--preset", choices=TABLES, default="paper", help="paper is for CIFAR-10")
    parser.add_argument("--data", required=True, help="anything that a trainer's --data takes")
    parser.add_argument("--literal", action="store_true", help="train AETv2 exactly as published")
    parser.add_argument("--places", help="the data of Table 4")
    parser.add_argument("--data-dir", help="where TFDS keeps its data sets")
    parser.add_argument("--epochs", type=float, help="by default each preset's")
    parser.add_argument("--batch-size", type=int, help="by default each preset's")
    parser.add_argument("--probe-epochs", type=float, help="by default the paper's")
    parser.add_argument("--stored", action="store_true", help="probe with no augmentation")
    parser.add_argument("--jobs", type=int, default=1, help="rows at once; they share the cores")
    parser.add_argument("--out", type=Path, default=Path("runs/aet-tables"))
    arguments = parser.parse_args()

    terms = {
        k: getattr(arguments, k)
        for k in ("preset", "literal", *TRAINING_FLAGS, "probe_epochs", "stored")
    }
    data = [arguments.data, arguments.places, arguments.data_dir]
    with cells(arguments.out, terms, data, arguments.jobs) as pool:
        jobs = {row: pool.submit(measure, row, arguments) for row in ROWS}
        results = {row: job.result() for row, job in jobs.items()}
    done = [title for title in TABLES[arguments.preset] if title in results["untrained"]]
    print("\n\n".join(table(title, results) for title in done))


if __name__ == "__main__":
    with console():
        main()
