"""Flags, made from the settings' fields."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Parser
from tf_equivariant.errors import UserError
from tf_equivariant.presets import PRESETS, default_config, preset_config
from tf_equivariant.settings import Config, DataSettings, flag
from tf_equivariant.storage import read_json

EVERY_SPLIT = DataSettings(split="all")
DATA_HELP = "an image folder, an .npz file, a folder of IDX files, a TFDS name, or digits"
_LISTS = {"image_size", "intensity_range", "feature_layers", "hidden_sizes", "layers"}


def add_settings(parser: Any, settings: Any, only: Collection[str] | None = None) -> None:
    """Adds a flag for each field. A flag that is not given stays out of the parsed arguments."""
    for name, field in type(settings).__pydantic_fields__.items():
        if only is not None and name not in only:
            continue
        value = getattr(settings, name)
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
        kind: dict[str, Any] = {"nargs": "+" if name in _LISTS else None, "metavar": "X"}
        parser.add_argument(
            flag(name),
            default=argparse.SUPPRESS,
            help=field.description + ("" if value is None else f" [{shown}]"),
            **({"action": argparse.BooleanOptionalAction} if isinstance(value, bool) else kind),
        )


def given_settings(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Returns the settings that were given, as text; "none" unsets one."""
    return {k: None if v == "none" else v for k, v in vars(arguments).items() if k in names}


def parse_config(
    method: str, parser: Parser, argv: Sequence[str] | None
) -> tuple[Config, argparse.Namespace]:
    """Reads a training command: the preset, then the `--config` file, then the flags."""
    # The preset is read first, so that --help shows its values.
    early = Parser(parser.prog, add_help=False)
    for each in (early, parser):
        each.add_argument("--preset", metavar="X", help=f"{' or '.join(PRESETS[method])} [fast]")
        each.add_argument("--config", metavar="FILE", type=Path, help="a JSON file of settings")
    first, _ = early.parse_known_args(argv)

    stored = read_json(first.config) if first.config else {}
    # A run's config.json and the tuner's best.json say what they are for; a typed file need not.
    named, preset = stored.pop("method", method), stored.pop("preset", "fast")
    if named != method:
        raise UserError(f"{first.config} is for {named}; use python -m trainers.{named}")
    start = default_config if "format_version" in stored else preset_config
    config = start(method, first.preset or str(preset))
    if not isinstance(settings := stored.get("settings", stored), dict):
        raise UserError(f'"settings" in {first.config} must be an object of names and values')
    config = config.replace(**{k.lstrip("-").replace("-", "_"): v for k, v in settings.items()})

    for title, group in config.groups().items():
        add_settings(parser.add_argument_group(title), group)
    arguments = parser.parse_args(argv)
    return config.replace(**given_settings(arguments, config.flat())), arguments
