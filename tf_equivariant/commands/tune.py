"""The command line of `python -m trainers.tune METHOD`. The search is in `training.tuning`."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Parser, console, show
from tf_equivariant.commands.flags import COMMON_SETTINGS, parse_config
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import real
from tf_equivariant.core.progress import status_line
from tf_equivariant.core.settings import Config
from tf_equivariant.recipes import RECIPES


def main(description: str | None, argv: Sequence[str] | None = None) -> None:
    with console():
        words = list(sys.argv[1:] if argv is None else argv)
        method = words[0] if words and words[0] in RECIPES else None
        # Without a method, --help still works, and shows the default one's flags.
        common = COMMON_SETTINGS - {"run_dir", "export_dir"}
        config, arguments = parse_config(method or "aetv2", _parser(description), words, common)
        if not method:
            raise UserError("put METHOD first, before any flag")
        if arguments.trials < 1:
            raise UserError(f"--trials must be at least 1, not {arguments.trials}")
        if config.run.run_dir or config.run.export_dir:
            raise UserError("each trial has its own run and export folders; give --out instead")

        with status_line():
            out, result = _search(config, arguments)
        show(result, _lines(method, out, result), arguments.json)


def _parser(description: str | None) -> Parser:
    parser = Parser("python -m trainers.tune", "%(prog)s METHOD [options]", description)
    add = parser.add_argument
    add("method", choices=list(RECIPES), metavar="METHOD", help="%(choices)s")
    add(
        "--algorithm",
        choices=["hyperband", "bayesian", "random"],
        default="hyperband",
        help="how trials are chosen [hyperband]",
    )
    add("--trials", type=int, default=25, metavar="N", help="the most trials to run [25]")
    add("--objective", choices=["knn", "retrieval"], help="by default knn if there are labels")
    add(
        "--vary",
        action="append",
        metavar="NAME=RANGE",
        help="such as learning-rate=1e-4:1e-2 or optimizer=adam,lion; may be repeated",
    )
    add("--out", type=Path, metavar="DIR", help="by default runs/METHOD-PRESET-DATA-search")
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def _search(config: Config, arguments: Namespace) -> tuple[Path, dict[str, Any]]:
    from tf_equivariant.data.loading import source_kind

    source_kind(config.data.data)  # Refuses missing images before TensorFlow loads.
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
        f"Trials are listed best first, by budget and then by {result['objective']}; "
        f"{result['failed']} failed."
    )
    if result["rank_correlation"] is not None:
        lines.append(f"Rank correlation of retrieval with kNN: {result['rank_correlation']:.2f}")
    # The default folders may well hold a run with the preset's own settings.
    export = Path("exported_models", real(out).name)
    flags = ["--config", result["best"], "--run-dir", out / "best", "--export-dir", export]
    return [*lines, f"Next: python -m trainers.{method} {shlex.join(map(str, flags))}"]
