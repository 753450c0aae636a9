"""The command line of `python -m trainers.METHOD`. The work is in `training.trainer`."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Parser, console, short_path, show
from tf_equivariant.commands.flags import LABEL_SETTINGS, as_flags, module_command, parse_config
from tf_equivariant.core.progress import status_line
from tf_equivariant.core.settings import Config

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
        parser.add_argument("--json", action="store_true", help="print the summary as JSON")
        config, arguments = parse_config(method, parser, argv)
        with status_line():
            summary = _train(config)
        if summary:
            show(summary, _closing_lines(config, summary), arguments.json)


def _train(config: Config) -> dict[str, Any] | None:
    from tf_equivariant.training.run_folder import check_command

    check_command(config)  # Refuses what it can before TensorFlow loads.
    from tf_equivariant.training.trainer import train

    with exit_if_interrupted():
        return train(config)


@contextmanager
def exit_if_interrupted() -> Iterator[None]:
    """Ends the command with one line if a signal stops its training. It loads TensorFlow."""
    from tf_equivariant.training.loop import Interrupted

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
    names = "data", "data_dir", *LABEL_SETTINGS
    data = as_flags({name: value for name in names if (value := getattr(config.data, name))})
    then = ["evaluate", "knn"] if summary["scored_on"] else ["cluster", "--out", "clusters"]
    commands = [["embed", export, *data, "--out", "features.npz"], [*then, "features.npz"]]
    if read_manifest(Path(export)).description.decodes == "registration":
        commands = [["align", export, "SOURCE", "TARGET", "--overlay", "overlay.png"]]
    return [*lines, "Next:", *("  " + module_command("tf_equivariant", *x) for x in commands)]


main = trainer_main
