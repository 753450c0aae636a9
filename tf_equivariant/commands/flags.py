"""Flags, made from the settings' fields."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from tf_equivariant.commands.console import Parser
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config, DataSettings, flag
from tf_equivariant.core.storage import read_json
from tf_equivariant.recipes import default_config, find_recipe, preset_config, presets_of

EVERY_SPLIT = DataSettings(split="all")
DATA_HELP = "an image folder, a stack, an .npz file, a folder of IDX files, a TFDS name, or digits"
# The settings, and keywords, that say which columns of a label table to read.
TABLE_COLUMNS = ("id_column", "label_column")
# What a run's config.json holds beside its settings.
_RECORDED = {
    "format_version",
    "image",
    "data_fingerprint",
    "class_names",
    "file_splits",
    "stratified",
}


def add_settings(
    parser: Any, settings: Any, only: Collection[str] | None = None, listed: bool = True
) -> None:
    """Adds a flag for each field. A flag that is not given stays out of the parsed arguments."""
    for name, field in type(settings).__pydantic_fields__.items():
        if only is not None and name not in only:
            continue
        value = getattr(settings, name)
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
        text = field.description + ("" if value is None else f" [{shown}]")
        kind: dict[str, Any] = {
            "nargs": "+" if _is_list(field.annotation) else None,
            "metavar": "X",
        }
        parser.add_argument(
            flag(name),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%") if listed else argparse.SUPPRESS,
            **(
                {"action": argparse.BooleanOptionalAction} if _is_switch(field.annotation) else kind
            ),
        )


def add_table_columns(parser: Any) -> None:
    """Adds `--id-column` and `--label-column`. Each parses as None unless it is given."""
    add_settings(parser, EVERY_SPLIT, TABLE_COLUMNS)
    parser.set_defaults(**dict.fromkeys(TABLE_COLUMNS))


def add_reading(parser: Any, names: Collection[str]) -> None:
    """Adds the last flags of a verb that runs a model, maybe a served one, over `--data`."""
    parser.add_argument("--timeout", type=float, default=60, help="seconds a request to a URL [60]")
    add_settings(parser, EVERY_SPLIT, names)


def _is_switch(kind: Any) -> bool:
    return kind in (bool, bool | None)


def _is_list(kind: Any) -> bool:
    return get_origin(kind) is tuple or any(map(_is_list, get_args(kind)))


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
        each.add_argument("--preset", metavar="X", help=f"{' or '.join(presets_of(method))} [fast]")
        each.add_argument("--config", metavar="FILE", type=Path, help="a JSON file of settings")
    first, _ = early.parse_known_args(argv)

    stored = read_json(first.config) if first.config else {}
    # A run's config.json and the tuner's best.json say what they are for; a typed file need not.
    named, preset = str(stored.pop("method", method)), str(stored.pop("preset", "fast"))
    if named == method:
        preset = first.preset or preset
    elif find_recipe(named, preset) is find_recipe(method, first.preset or "fast"):
        preset = first.preset or "fast"
    else:
        raise UserError(f"{first.config} is for {named}; use python -m trainers.{named}")
    config = (default_config if "format_version" in stored else preset_config)(method, preset)
    if not isinstance(inner := stored.pop("settings", {}), dict):
        raise UserError(f'"settings" in {first.config} must be an object of names and values')
    # What was typed beside "settings" wins over it.
    for settings in inner, {k: v for k, v in stored.items() if k not in _RECORDED}:
        config = config.replace(**{k.lstrip("-").replace("-", "_"): v for k, v in settings.items()})

    for title, group in config.groups().items():
        add_settings(parser.add_argument_group(title), group)
    arguments = parser.parse_args(argv)
    return config.replace(**given_settings(arguments, config.flat())), arguments
