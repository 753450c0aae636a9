"""`python -m trainers.tune METHOD`."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Parser, console, show
from tf_equivariant.commands.flags import parse_config
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import real
from tf_equivariant.core.progress import status_line
from tf_equivariant.core.settings import Config
from tf_equivariant.recipes import RECIPES


def main(description: str | None, argv: Sequence[str] | None = None) -> None:
    with console():
        words = list(sys.argv[1:] if argv is None else argv)
        parser = Parser("python -m trainers.tune", "%(prog)s METHOD [options]", description)
        parser.add_argument("method", choices=list(RECIPES), help="comes first")
        parser.add_argument(
            "--algorithm", choices=["hyperband", "bayesian", "random"], default="hyperband"
        )
        parser.add_argument("--trials", type=int, default=25, help="at most this many [25]")
        parser.add_argument(
            "--objective", choices=["knn", "retrieval"], help="by default knn if there are labels"
        )
        parser.add_argument(
            "--vary",
            action="append",
            metavar="NAME=RANGE",
            help="such as learning-rate=1e-4:1e-2 or optimizer=adam,lion; may be repeated",
        )
        parser.add_argument("--out", type=Path, help="by default runs/METHOD-PRESET-DATA-search")
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        method = words[0] if words and words[0] in RECIPES else None
        config, arguments = parse_config(method or "aetv2", parser, words)
        if not method or arguments.trials < 1:
            raise UserError("put METHOD first, and give --trials of at least 1")
        if config.run.run_dir or config.run.export_dir:
            raise UserError("each trial has its own run and export folders; give --out instead")

        with status_line():
            out, result = _search(config, arguments)
        show(result, _lines(method, out, result), arguments.json)


def _search(config: Config, arguments: Namespace) -> tuple[Path, dict[str, Any]]:
    from tf_equivariant.data.loading import source_kind

    source_kind(config.data.data)
    from tf_equivariant.training.run_folder import default_folders
    from tf_equivariant.training.tuning import as_searched, default_space, tune

    out = arguments.out or Path(f"{default_folders(config)[0]}-search")
    config = as_searched(config, out)
    pairs = (text.partition("=") for text in arguments.vary or ())
    space = {name.replace("-", "_"): values for name, _, values in pairs} or {
        # A setting that the user gave stays as given.
        name: values
        for name, values in default_space(config).items()
        if name not in arguments
    }
    result = tune(config, out, space, arguments.algorithm, arguments.trials, arguments.objective)
    return out, result


def _lines(method: str, out: Path, result: dict[str, Any]) -> list[str]:
    lines = []
    for row in result["trials"]:
        scores = "  ".join(
            f"{k} {row[k]:.3f}" for k in ("knn", "knn_untrained", "retrieval") if k in row
        )
        settings = " ".join(f"{name}={value}" for name, value in row["settings"].items())
        lines.append(
            f"trial {row['trial']}  budget {row['budget_share']:4.0%}  {scores}  {settings}"
        )
    lines.append(
        f"Best first, by budget and then {result['objective']}; {result['failed']} failed."
    )
    if result["rank_correlation"] is not None:
        lines.append(f"Rank correlation of retrieval with kNN: {result['rank_correlation']:.2f}")
    # The default folders may well hold a run with the preset's own settings.
    export = Path("exported_models", real(out).name)
    flags = ["--config", result["best"], "--run-dir", out / "best", "--export-dir", export]
    return [*lines, f"Next: python -m trainers.{method} {shlex.join(map(str, flags))}"]
