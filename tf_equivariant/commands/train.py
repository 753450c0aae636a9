"""`python -m trainers.METHOD`."""

import logging
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Parser, console, short_path, show
from tf_equivariant.commands.flags import TABLE_COLUMNS, parse_config
from tf_equivariant.core.progress import status_line
from tf_equivariant.core.settings import Config, flag

logger = logging.getLogger(__name__)


def trainer_main(
    method: str, description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """Runs a method's trainer as a command, with every flag, message and exit status.

    Args:
        method: Its name.
        description: For `--help`.
        argv: The flags; by default the program's own.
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

    check_command(config)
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
    # By this interpreter's own name, since its environment may not be activated.
    program = [short_path(Path(sys.executable)), "-m", "tf_equivariant"]
    names = "data", "data_dir", "labels", *TABLE_COLUMNS
    data = [(flag(name), getattr(config.data, name)) for name in names]
    embed = ["embed", export, *(word for pair in data if pair[1] for word in pair)]
    then = ["evaluate", "knn"] if summary["scored_on"] else ["cluster", "--out", "clusters"]
    commands = [[*embed, "--out", "features.npz"], [*then, "features.npz"]]
    if read_manifest(Path(export)).description.decodes == "registration":
        commands = [["align", export, "SOURCE", "TARGET", "--overlay", "overlay.png"]]
    return [*lines, "Next:", *(f"  {shlex.join([*program, *words])}" for words in commands)]


main = trainer_main
