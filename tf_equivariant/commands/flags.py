"""Declaring flags: one at a time with `argument`, or from a class of settings with `settings_of`.

Flags that several verbs share are constants here. `parse_config` parses a training command.
"""

import argparse
import dataclasses
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from tf_equivariant.commands.console import Outcome, Parser, Service, short_path
from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config, DataSettings, flag
from tf_equivariant.core.storage import read_json
from tf_equivariant.recipes import default_config, find_recipe, preset_config, suited_to_budget

# A declaration adds one flag or several to a parser, or to a group of its arguments.
Declaration = Callable[[Any], object]

DATA_HELP = "an image folder, a stack, an .npz file, a folder of IDX files, a TFDS name, or digits"
MODEL_HELP = "an export folder, one version in it, or a TF Serving URL"
FEATURES_HELP = "an .npz file from `embed`, or several"
# The verbs' defaults: unlike a trainer, a verb reads every split.
EVERY_SPLIT = DataSettings(split="all")
TABLE_COLUMNS = ("id_column", "label_column")
LABEL_SETTINGS = ("labels", *TABLE_COLUMNS)
# The settings that still apply once a model has fixed the size and channels of its images.
READING_SETTINGS = ("data_dir", "intensity_range", "frames", "strict", "keep_masks", "files")
REGION_SETTINGS = ("objects", "tiles", "box_margin", "hide_neighbours")
# The settings that a trainer's --help lists. --help-all adds the others.
COMMON_SETTINGS = {
    *("data", "labels", "image_size", "channels", "intensity_range", "fit", "frames"),
    *("objects", "tiles"),
    *("epochs", "steps", "minutes", "batch_size", "seed", "learning_rate"),
    *("init_from", "pretrained", "backbone", "flip", "code_size", "run_dir", "export_dir"),
}
# What a run's config.json holds beside its settings.
_RECORDED = {
    "format_version",
    "image",
    "data_fingerprint",
    "class_names",
    "file_splits",
    "stratified",
}
# What --help calls the values of settings whose names and types do not say what they take.
_VALUE_NAMES = {
    "image_size": "SIDE",
    "init_from": "RUN_DIR",
    "intensity_range": ("BLACK", "WHITE"),
    "labels": "TABLE.csv",
    "l2": "WEIGHT",
    "no_data": "VALUE",
    "objects": "PATH",
    "tiles": "SIDE",
    "pretrained": "MODEL",
    "pretrained_size": "SIDE",
}


class Verb(NamedTuple):
    run: Callable[..., Outcome | Service]
    flags: Sequence[Declaration]
    texts: Mapping[str, Any]  # Any `usage` or `epilog` for its --help.

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


def verb(*flags: Declaration, **texts: str) -> Callable[[Callable[..., Outcome | Service]], Verb]:
    """Makes a verb of a function that receives the values of these flags as keywords."""
    return lambda run: Verb(run, flags, texts)


def argument(name: str, value_name: str, text: str, **options: Any) -> Declaration:
    """Declares a flag or a positional argument, with argparse's `options`."""
    text += " [%(default)s]" if "default" in options else ""
    return lambda parser: parser.add_argument(name, metavar=value_name, help=text, **options)


def switch(name: str, text: str) -> Declaration:
    """Declares a flag that takes no value."""
    return lambda parser: parser.add_argument(name, action="store_true", help=text)


def together(*flags: Declaration, title: str | None = None) -> Declaration:
    """Declares several flags, which `--help` lists under the `title` if there is one."""

    def declare(parser: Any) -> None:
        group = parser.add_argument_group(title) if title else parser
        for each in flags:
            each(group)

    return declare


def settings_of(
    settings: Any, only: Collection[str] | None = None, hidden: Collection[str] = ()
) -> Declaration:
    """Declares a flag for each field of a settings object, whose values `--help` shows.

    Values are parsed as text, for the settings' own class to convert and check, and "none" as None.
    A flag that is not given is absent from the parsed arguments. `hidden` ones are not in `--help`.
    """

    def declare(parser: Any) -> None:
        for name, field in type(settings).__pydantic_fields__.items():
            if only is None or name in only:
                text = field.description + _default_note(getattr(settings, name))
                parser.add_argument(
                    flag(name),
                    default=argparse.SUPPRESS,
                    help=argparse.SUPPRESS if name in hidden else text.replace("%", "%%"),
                    **_value_options(name, field.annotation),
                )

    return declare


def model_and_data(*settings: str, model_help: str = MODEL_HELP) -> Declaration:
    """Declares MODEL, `--data`, the settings for reading it, and these other `settings`."""
    data = argument("--data", "DATA", DATA_HELP, required=True)
    reading = settings_of(EVERY_SPLIT, [*settings, *READING_SETTINGS, *REGION_SETTINGS])
    model = argument("model", "MODEL", model_help)
    return together(model, together(data, reading, title="reading the images"))


def label_table(purpose: str) -> Declaration:
    table = argument("--labels", "TABLE.csv", f"a table of file name and label{purpose}")
    return together(table, settings_of(EVERY_SPLIT, TABLE_COLUMNS))


def head_export(head: str) -> Declaration:
    """Declares the flags that export the features' model with a classifier or clusters on top."""
    return together(
        argument("--export-dir", "DIR", f"export the model with {head} on top"),
        argument("--model", "MODEL", "the features' model; by default where `embed` found it"),
    )


CLUSTER_COUNT = argument("--clusters", "K", "a number, or auto", default="auto")
FEATURES = argument("features", "FEATURES", FEATURES_HELP, nargs="+")
JSON = switch("--json", "print the result as JSON")
METADATA = argument(
    "--metadata",
    "TABLE.csv",
    "your own columns, by image or by file, to colour, filter and sort by",
)
MOVED_DATA = argument("--data", "DATA", "where the images are, if they have moved since `embed`")
OUT_TABLE = argument("--out", "NAME.csv", "the table to write", required=True)
SEED = argument("--seed", "N", "for random choices", type=int, default=0)
TIMEOUT = argument(
    "--timeout", "SECONDS", "the wait for each reply, if MODEL is a URL", type=float, default=60
)


def parse_config(
    method: str,
    parser: Parser,
    argv: Sequence[str] | None,
    common: Collection[str] = COMMON_SETTINGS,
) -> tuple[Config, argparse.Namespace]:
    """Adds a method's settings to a parser, whose `--help` lists the `common` ones, and parses.

    Flags override the `--config` file, which overrides the preset.
    """
    # The preset and the file are read first, so that the help shows their values.
    early = Parser(parser.prog, add_help=False)
    early.add_argument("--help-all", action="store_true")
    parser.add_argument("--help-all", action="help", help="show every flag, and exit")
    presets = ", ".join(find_recipe(method).presets)
    for each in early, parser:
        each.add_argument("--preset", help=f"the settings to start from: {presets} [fast]")
        each.add_argument("--config", metavar="FILE", type=Path, help="a JSON file of settings")
    first, _ = early.parse_known_args(argv)
    config, from_file = _starting_config(method, first.preset, first.config)

    hidden = set() if first.help_all else config.flat().keys() - common
    for title, group in config.groups().items():
        settings_of(group, hidden=hidden)(parser.add_argument_group(title))
    if hidden:
        parser.epilog = f"--help-all lists {len(hidden)} more flags, with all of this method's own."
    arguments, names = parser.parse_args(argv), config.flat()
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return suited_to_budget(config.replace(**given), {*from_file, *given}), arguments


def setting_names(settings: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(settings)]


def none_or_text(text: str) -> str | None:
    return None if text == "none" else text


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Returns the words of a command line that gives these settings."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            values = value if isinstance(value, list) else ["none" if value is None else value]
            words += [flag(name), *(f"{x:g}" if isinstance(x, float) else str(x) for x in values)]
    return words


def module_command(*words: Any) -> str:
    """Returns `python -m WORDS`, by this interpreter's path: its environment may not be active."""
    return shlex.join([short_path(Path(sys.executable)), "-m", *map(str, words)])


def _starting_config(method: str, preset: str | None, file: Path | None) -> tuple[Config, set[str]]:
    """Returns the preset with the file's settings laid over it, and those settings' names."""
    stored = migrations.upgraded_run(read_json(file)) if file else {}
    # A run's config.json and the tuner's best.json name a method and a preset; others need not.
    stored_method, stored_preset = stored.pop("method", method), str(stored.pop("preset", "fast"))
    if stored_method != method:
        raise UserError(f"{file} is for {stored_method}; use python -m trainers.{stored_method}")
    base = default_config if "format_version" in stored else preset_config
    config = base(method, preset or stored_preset)
    if not isinstance(inner := stored.pop("settings", {}), dict):
        raise UserError(f'"settings" in {file} must be an object of names and values')
    names: set[str] = set()
    # A setting that the user added beside "settings" overrides it.
    for settings in inner, {k: v for k, v in stored.items() if k not in _RECORDED}:
        given = {key.lstrip("-").replace("-", "_"): value for key, value in settings.items()}
        config, names = config.replace(**given), {*names, *given}
    return config, names


def _default_note(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return " [on]" if value else " [off]"
    return f" [{' '.join(map(str, value)) if isinstance(value, tuple) else value}]"


def _value_options(name: str, annotation: Any) -> dict[str, Any]:
    """Returns argparse's options for how many values a setting takes, and what to call them."""
    if annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    types = list(_nested_types(annotation))
    value_name = _VALUE_NAMES.get(name) or _value_name(name, types)
    if isinstance(value_name, tuple):
        return {"nargs": len(value_name), "metavar": value_name}
    if any(get_origin(each) is tuple for each in types):
        return {"nargs": "+", "metavar": value_name}
    return {"type": none_or_text, "metavar": value_name}


def _value_name(name: str, types: list[Any]) -> str:
    """Returns the choices, N for an integer, or else the name's last word: --learning-rate RATE."""
    if choices := [value for x in types if get_origin(x) is Literal for value in get_args(x)]:
        return "{" + ",".join(map(str, choices)) + "}"
    return "N" if int in types else name.rpartition("_")[2].upper()


def _nested_types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _nested_types(argument)
