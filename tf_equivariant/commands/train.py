"""The command lines of `python -m trainers.METHOD` and `python -m trainers.tune METHOD`.

The work is in `training.trainer` and `training.tuning`.
"""

import logging
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tf_equivariant.commands import flags
from tf_equivariant.commands.console import Parser, console, short_path, show
from tf_equivariant.commands.flags import argument, as_flags, module_command, parse_config
from tf_equivariant.core.errors import Interrupted, UserError
from tf_equivariant.core.paths import real
from tf_equivariant.core.progress import status_line
from tf_equivariant.core.settings import Config
from tf_equivariant.core.tasks import launched_task
from tf_equivariant.recipes import RECIPES

logger = logging.getLogger(__name__)


def trainer_main(
    method: str, description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """Runs a method's trainer as a command, with every flag, message and exit status.

    Args:
        method: A built-in method's name, or one given to `register_method`.
        description: The first paragraph of `--help`.
        argv: The flags; by default the program's own.

    Example:
        >>> from tf_equivariant import trainer_main
        >>> trainer_main("ae", argv=["--steps", "2", "--hidden-sizes", "16"])
        Export after 2 steps: exported_models/ae-fast-digits/1
        ...
    """
    with console():
        parser = Parser(f"python -m trainers.{method}", "%(prog)s [options]", description)
        flags.JSON(parser)
        config, arguments = parse_config(method, parser, argv)
        with status_line():
            summary = _train(config)
        if summary:
            show(summary, _closing_lines(config, summary), arguments.json)


def tuner_main(description: str | None, argv: Sequence[str] | None = None) -> None:
    """Runs a hyperparameter search as a command."""
    with console():
        words = list(sys.argv[1:] if argv is None else argv)
        method = words[0] if words and words[0] in RECIPES else None
        # Without a method, --help still works, and shows the default one's flags.
        common = flags.COMMON_SETTINGS - {"run_dir", "export_dir"}
        config, arguments = parse_config(
            method or "aetv2", _tuner_parser(description), words, common
        )
        if not method:
            raise UserError("put METHOD first, before any flag")
        if arguments.trials < 1:
            raise UserError(f"--trials must be at least 1, not {arguments.trials}")
        if config.run.run_dir or config.run.export_dir:
            raise UserError("each trial has its own run and export folders; give --out instead")

        with status_line():
            out, result = _search(config, arguments)
        show(result, _trial_lines(method, out, result), arguments.json)


def _train(config: Config) -> dict[str, Any] | None:
    from tf_equivariant.training.run_folder import check_command

    check_command(config)  # Refuses what it can before TensorFlow loads.
    from tf_equivariant.training.trainer import train

    with exit_if_interrupted():
        return train(config)


@contextmanager
def exit_if_interrupted() -> Iterator[None]:
    """Ends the command with one line if a signal stops its training."""
    try:
        yield
    except Interrupted as stop:
        logger.info("%s", stop)
        sys.exit(128 + stop.signal)


def _closing_lines(config: Config, summary: dict[str, Any]) -> list[str]:
    from tf_equivariant.exports.manifest import read_manifest

    export, metrics = short_path(Path(summary["export"])), summary["metrics"]
    lines = [f"Export after {summary['steps']:,} steps: {export}"]
    if summary["scored_on"]:
        lines.append(
            f"kNN accuracy: {metrics['knn']:.1%}; untrained encoder: "
            f"{metrics['knn_untrained']:.1%} ({summary['scored_on']})"
        )
    if "retrieval" in metrics:
        lines.append(
            f"Retrieval score: {metrics['retrieval']:.3f}; untrained encoder: "
            f"{metrics['retrieval_untrained']:.3f} (1 if one view of an image always finds another)"
        )
    if "corner_error_px" in metrics:
        lines.append(
            f"Mean corner error: {metrics['corner_error_px']:.1f} px; untrained model: "
            f"{metrics['corner_error_px_untrained']:.1f} px"
        )
    names = "data", "data_dir", "objects", *flags.LABEL_SETTINGS
    data = as_flags({name: value for name in names if (value := getattr(config.data, name))})
    then = ["evaluate", "knn"] if summary["scored_on"] else ["cluster", "--out", "clusters"]
    # Left to itself in a worker's shell, `embed` would take that worker's shard.
    whole = ["--shard", "1/1"] if launched_task().total > 1 else []
    commands = [["embed", export, *data, *whole, "--out", "features.npz"], [*then, "features.npz"]]
    if read_manifest(Path(export)).description.decodes == "registration":
        commands = [["align", export, "SOURCE", "TARGET", "--overlay", "overlay.png"]]
    return [*lines, "Next:", *("  " + module_command("tf_equivariant", *x) for x in commands)]


def _tuner_parser(description: str | None) -> Parser:
    parser = Parser("python -m trainers.tune", "%(prog)s METHOD [options]", description)
    algorithms = ["hyperband", "bayesian", "random"]
    examples = "learning-rate=1e-4:1e-2 or optimizer=adam,lion"
    flags.together(
        argument("method", "METHOD", "%(choices)s", choices=list(RECIPES)),
        argument("--algorithm", "NAME", "%(choices)s", choices=algorithms, default="hyperband"),
        argument("--trials", "N", "the most trials to run", type=int, default=25),
        argument(
            "--objective",
            "NAME",
            "%(choices)s; by default knn if there are labels",
            choices=["knn", "retrieval"],
        ),
        argument("--vary", "NAME=RANGE", f"such as {examples}; may be repeated", action="append"),
        argument("--out", "DIR", "by default runs/METHOD-PRESET-DATA-search", type=Path),
        flags.JSON,
    )(parser)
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


def _trial_lines(method: str, out: Path, result: dict[str, Any]) -> list[str]:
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
    words = ["--config", result["best"], "--run-dir", out / "best", "--export-dir", export]
    return [*lines, f"Next: python -m trainers.{method} {shlex.join(map(str, words))}"]
