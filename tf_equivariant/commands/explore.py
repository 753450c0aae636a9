"""`explore`: the whole job in one command."""

import dataclasses
import logging
import shlex
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Outcome, Run, short_path
from tf_equivariant.commands.feature_verbs import cluster_lines
from tf_equivariant.commands.flags import (
    DATA_HELP,
    EVERY_SPLIT,
    TABLE_COLUMNS,
    add_settings,
    given_settings,
)
from tf_equivariant.commands.train import exit_if_interrupted
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import TrainingSettings, flag
from tf_equivariant.recipes import preset_config

logger = logging.getLogger(__name__)

PRETRAINED = "facebook/dinov2-small"
_METHODS = ("posefree", "aetv2", "aeae")
# What to advise in place of each flag that the trainers have and this verb lacks.
_OWN_ADVICE = {
    "--learning-rate": "try another --seed or --method, with a new --out",
    "--batch-size": "give a smaller --image-size",
    "--run-dir": "give a new --out",
}


def explore(parser: ArgumentParser) -> Run:
    """Go from images to clusters and a report, choosing the method by what the images show."""
    reading = {*dataclasses.asdict(EVERY_SPLIT)} - {"data", "split"}
    training = {"seed", "pretrained_size", "pretrained_share"}
    parser.add_argument("data", help=DATA_HELP)
    parser.add_argument("--out", type=Path, default="explored", help="a folder [explored]")
    parser.add_argument("--minutes", default="5", metavar="N", help="for training [5]")
    parser.add_argument("--clusters", default="auto", metavar="K", help="a number, or auto [auto]")
    chosen = parser.add_argument_group("to override what it chooses")
    chosen.add_argument("--method", choices=_METHODS)
    chosen.add_argument("--flip", action=BooleanOptionalAction, help="train on mirror images too")
    chosen.add_argument(
        "--pretrained",
        default=PRETRAINED,
        metavar="X",
        help=f"a Hugging Face name, a folder, or none for no download [{PRETRAINED}]",
    )
    add_settings(chosen, TrainingSettings(), training)
    add_settings(parser.add_argument_group("reading"), EVERY_SPLIT, reading)

    def run(arguments: Namespace) -> Outcome:
        asked = given_settings(arguments, {*reading, *training, "minutes", "pretrained"})
        # Checked before the slow imports, and in one spelling, so that "5.0" resumes "5".
        checked = preset_config("aetv2").replace(**asked).flat()
        asked = {k: list(v) if isinstance(v := checked[k], tuple) else v for k in asked}
        asked |= {k: v for k in ("data", "method", "flip") if (v := vars(arguments)[k]) is not None}
        with _own_messages():
            found = _explore(asked, arguments.out, arguments.clusters)
        lines = cluster_lines(found, arguments.clusters, arguments.out)
        return found, [f"Model: {found['export']}", *lines]

    return run


def _explore(asked: Mapping[str, Any], out: Path, clusters: str) -> dict[str, Any]:
    from tf_equivariant.exploring.state import agenda_bytes, check_request, locked

    before = agenda_bytes(out)
    begun = check_request(asked, out, clusters)
    logger.info("Looking at %s.", asked["data"])
    from tf_equivariant.exploring.explore import carry_out, decide

    agenda = begun or decide(asked, clusters)
    with locked(out, before), exit_if_interrupted():
        if not begun:
            agenda.save(out)
        settings = agenda.flags(asked, out)
        commands = _commands(agenda.method, settings, out, clusters)
        logger.info("Chose %s, since %s. These would do the same:", agenda.method, agenda.reason)
        for command in commands:
            logger.info("  %s", command)
        found = carry_out(preset_config(agenda.method).replace(**settings), out, clusters)
    return {**found, "recipe": agenda.method, "reason": agenda.reason, "commands": commands}


def _commands(method: str, settings: Mapping[str, Any], out: Path, clusters: str) -> list[str]:
    from tf_equivariant.exploring.state import PLACES

    def some(*names: str) -> list[str]:
        return _flags({name: settings[name] for name in names if name in settings})

    model, features = str(out / "model"), str(out / "features.npz")
    commands: list[list[Any]] = [
        [f"trainers.{method}", *_flags(settings)],
        ["tf_equivariant", "embed", model, *some(*PLACES), "--out", features],
        [
            "tf_equivariant",
            "cluster",
            features,
            "--clusters",
            clusters,
            *some("seed", "labels", *TABLE_COLUMNS),
            "--out",
            out,
        ],
    ]
    python = short_path(Path(sys.executable))
    return [shlex.join(map(str, [python, "-m", *words])) for words in commands]


def _flags(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            values = value if isinstance(value, list) else ["none" if value is None else value]
            words += [flag(name), *(f"{x:g}" if isinstance(x, float) else str(x) for x in values)]
    return words


def _with_own_advice(message: str) -> str:
    """Replaces a message's advice, which follows its last semicolon, if it is for a trainer."""
    # The images are a positional argument here.
    message = message.removeprefix("--data ").removesuffix(" as --data")
    cause, _, advice = message.rpartition("; ")
    for trainer_flag, own_advice in _OWN_ADVICE.items():
        if cause and trainer_flag in advice.split():
            return f"{cause}; {own_advice}"
    return message


@contextmanager
def _own_messages() -> Iterator[None]:
    """Fits the steps' errors and warnings to this verb.

    Their advice names only its flags. A note is shown once, though every step reads the images.
    """
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        record.msg, record.args = _with_own_advice(record.getMessage()), ()
        fresh = record.msg not in seen
        seen.add(record.msg)
        return fresh

    handlers = list(logging.getLogger("tf_equivariant").handlers)
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    except UserError as error:
        raise UserError(_with_own_advice(str(error))) from error
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


VERBS = (explore,)
