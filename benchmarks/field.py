"""Scores `explore` on users' kinds of images, beside the frozen encoder that they would use."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from tf_equivariant.commands.explore import PRETRAINED

from benchmarks.field_scores import Scores, load_set, score
from benchmarks.tables import cells, markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.features.files import read_features

ROWS = {"explore": [], "none": ["--pretrained", "none"], "peer": None}


def run(*words: object) -> float:
    """Runs a module in a process of its own; returns its peak memory in GB."""
    process = subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed")
    return usage.ru_maxrss / 1e6


def measure(name: str, row: str, arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.out / f"{name}-{row}"
    if (folder / "scores.json").exists():
        return read_json(folder / "scores.json")
    data, labels, _ = load_set(arguments.root, name, arguments.out / f"data-{row}")
    began, features, flags = time.monotonic(), folder / "features.npz", ROWS[row]
    if flags is None:
        places = "--run-dir", folder / "run", "--export-dir", folder / "model"
        run("trainers.aetv2", "--data", data, "--pretrained", PRETRAINED, "--steps", 0, *places)
        peak = run("tf_equivariant", "embed", places[-1], "--data", data, "--out", features)
    else:
        budget = "--minutes", arguments.minutes, "--clusters", len(np.unique(labels))
        peak = run("tf_equivariant", "explore", data, *budget, "--out", folder, *flags)
    found = {"minutes": (time.monotonic() - began) / 60, "peak": peak}
    values = read_features(features).values
    scores = score(values, labels, peer=flags is None)
    stored, summary = (read_json(folder / "run" / f"{x}.json") for x in ("config", "summary"))
    trained = f"{stored['method']}, {summary['steps']:,} steps" if summary["steps"] else ""
    write_json(folder / "scores.json", {**found, "scores": scores, "trained": trained})
    return read_json(folder / "scores.json")


def main() -> None:
    parser = Parser("python -m benchmarks.field", description=__doc__)
    parser.add_argument("root", type=Path, help="holds the sets, as CLASS/ folders or .npz files")
    parser.add_argument("--sets", nargs="+", default=["plankton", "blood", "wafers", "flowers"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/field"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores")
    arguments = parser.parse_args()

    terms = {"minutes": arguments.minutes, "jobs": arguments.jobs}
    with cells(arguments.out, terms, [str(arguments.root)], arguments.jobs) as pool:
        keys = [(name, row) for name in arguments.sets for row in arguments.rows]
        started = {key: pool.submit(measure, *key, arguments) for key in keys}
        results = {key: each.result() for key, each in started.items()}
    lines = [
        [*key, str(Scores(*x["scores"])), x["trained"], f"{x['minutes']:.1f}", f"{x['peak']:.1f}"]
        for key, x in results.items()
    ]
    headings = ["", "", "kNN / five labels / clustering", "Trained", "Minutes", "Peak GB"]
    print(markdown(headings, lines))


if __name__ == "__main__":
    with console():
        main()
