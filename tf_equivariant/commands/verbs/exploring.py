"""The verbs for a first look at a set of images."""

import logging
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tf_equivariant.commands import flags
from tf_equivariant.commands.console import Outcome
from tf_equivariant.commands.flags import argument, as_flags, module_command, settings_of, verb
from tf_equivariant.commands.train import exit_if_interrupted
from tf_equivariant.commands.verbs.features import cluster_lines, label_line
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, check_picture_name
from tf_equivariant.core.settings import TrainingSettings
from tf_equivariant.exploring import METHODS, PRETRAINED
from tf_equivariant.recipes import RECIPES, preset_config

logger = logging.getLogger(__name__)

# What to advise in place of each flag that the trainers have and `explore` lacks.
_EXPLORE_ADVICE = {
    "--learning-rate": "try another --seed or --method, with a new --out",
    "--batch-size": "give a smaller --image-size",
    "--run-dir": "give a new --out",
}
# `inspect` lists this many classes, sizes and so on, to keep each tally short. --json has them all.
_MOST_LISTED = 12
_DATA = argument("data", "DATA", flags.DATA_HELP)
_READING = {*flags.setting_names(flags.EVERY_SPLIT)} - {"data"}


def _choice_of_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--method", choices=METHODS, help="by default chosen from the images")
    text = "train on mirror images too; by default chosen from the images"
    add("--flip", action=BooleanOptionalAction, help=text)
    text = "subtract each image's own background; by default if the backgrounds' tint varies"
    add("--own-background", action=BooleanOptionalAction, help=text)
    text = (
        "a frozen encoder whose features are joined to the trained ones: a Hugging Face name, "
        f"a folder, or none for no download [{PRETRAINED}]"
    )
    add("--pretrained", type=flags.none_or_text, default=PRETRAINED, metavar="MODEL", help=text)
    text = "that encoder's share of the features' variance; by default chosen from the images"
    add("--pretrained-share", default=SUPPRESS, metavar="SHARE", help=text)
    text = "merge the encoder's patches of plain background; by default if that saves training time"
    add("--merge-tokens", action=BooleanOptionalAction, help=text)
    text = (
        "learn the encoder's features of this many images, and export without it; 0 always joins; "
        "by default it distils a large set that joining would take too long for"
    )
    add("--distil", metavar="IMAGES", help=text)
    settings_of(TrainingSettings(), ["seed", "pretrained_size"])(parser)


@verb(
    _DATA,
    argument("--out", "DIR", "for the results", type=Path, default="explored"),
    argument("--minutes", "MINUTES", "the training budget", type=flags.none_or_text, default="5"),
    flags.CLUSTER_COUNT,
    flags.METADATA,
    flags.together(_choice_of_model, title="the model"),
    flags.together(
        settings_of(flags.EVERY_SPLIT, _READING - {"split"}), title="reading the images"
    ),
    usage="%(prog)s DATA [options]",
)
def explore(out: Path, clusters: str, metadata: str | None, **settings: Any) -> Outcome:
    """Choose a method, train, embed and cluster, all in one command."""
    from tf_equivariant.exploring.explore import run_exploration

    def announce(method: str, trainer_settings: dict[str, Any]) -> dict[str, Any]:
        commands = _equivalent_commands(method, trainer_settings, out, clusters, metadata)
        logger.info("To choose another, give --method. To run the steps one by one:")
        for command in commands:
            logger.info("  %s", command)
        return {"commands": commands}

    with _messages_for_explore(), exit_if_interrupted():
        found = run_exploration(settings, out, clusters, metadata, announce)
    return found, [f"Model: {found['export']}", *cluster_lines(found, out), label_line(out)]


def _every_methods_settings(parser: ArgumentParser) -> None:
    settings_of(TrainingSettings(), ["seed"], hidden=["seed"])(parser)
    # Methods share names such as --backbone, and a flag can be added only once.
    added: set[str] = set()
    for recipe in RECIPES.values():
        settings = recipe.presets["fast"].model
        new = {*flags.setting_names(settings)} - added
        settings_of(settings, new, hidden=new)(parser)
        added |= new


@verb(
    _DATA,
    argument("--method", "METHOD", ", ".join(RECIPES), default="aetv2"),
    argument("--preset", "PRESET", "one of that method's presets", default="fast"),
    argument("--out", "NAME.png", "the picture to draw [inspect.png]", type=Path),
    flags.together(settings_of(flags.EVERY_SPLIT, _READING), title="reading the images"),
    _every_methods_settings,
    usage="%(prog)s DATA [options]",
    epilog="It also takes --seed and the method's own flags, such as --crop-area.",
)
def inspect(method: str, preset: str, out: Path | None, **settings: Any) -> Outcome:
    """Count and check images, and draw their training augmentations."""
    config = preset_config(method, preset, **{"split": "all", **settings})
    guard = Guard(config.data.data, config.data.labels)
    out = guard.named(out) if out else guard.chosen(Path("inspect.png"))
    check_picture_name(out)
    from tf_equivariant.data.loading import source_kind

    source_kind(config.data.data)  # Refuses missing images before TensorFlow loads.
    from tf_equivariant.training.inspection import inspect_data

    found = inspect_data(config, out)
    return found, _inspection_lines(found)


def _equivalent_commands(
    method: str, settings: Mapping[str, Any], out: Path, clusters: str, metadata: str | None
) -> list[str]:
    from tf_equivariant.exploring.state import SOURCE_SETTINGS

    def given(*names: str) -> list[str]:
        return as_flags({name: settings[name] for name in names if name in settings})

    features = out / "features.npz"
    embed = ["embed", out / "model", *given(*SOURCE_SETTINGS), "--out", features]
    cluster = ["cluster", features, "--clusters", clusters, *given("seed", *flags.LABEL_SETTINGS)]
    cluster += ["--metadata", metadata] if metadata else []
    return [
        module_command(f"trainers.{method}", *as_flags(settings)),
        module_command("tf_equivariant", *embed),
        module_command("tf_equivariant", *cluster, "--out", out),
    ]


@contextmanager
def _messages_for_explore() -> Iterator[None]:
    """Adapts the advice in the steps' errors and notes, and shows each note only once."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        record.msg, record.args = _with_explore_advice(record.getMessage()), ()
        new = record.msg not in seen
        seen.add(record.msg)
        return new

    handlers = list(logging.getLogger("tf_equivariant").handlers)
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    except UserError as error:
        raise UserError(_with_explore_advice(str(error))) from error
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


def _with_explore_advice(message: str) -> str:
    """Replaces a message's advice, which follows its last semicolon, if it is for a trainer."""
    # The images are a positional argument here.
    message = message.removeprefix("--data ").removesuffix(" as --data")
    cause, _, advice = message.rpartition("; ")
    for trainer_flag, replacement in _EXPLORE_ADVICE.items():
        if cause and trainer_flag in advice.split():
            return f"{cause}; {replacement}"
    return message


def _inspection_lines(found: dict[str, Any]) -> list[str]:
    tallies = ["splits", "classes", "sizes", "modes", "types", "axes"]
    if found["frames"].keys() != {"1"}:
        tallies.append("frames")
    image = found["image"]
    kind, rows = "grey" if image["channels"] == 1 else "colour", " and their training views"
    if image["channels"] > 1 and not image["colour"]:
        kind, rows = f"{image['channels']} channels", ", their training views, and each channel"
    drawn = "Frames; and below them, regions" if found["regions"] else "Images (top row)"
    noun = "Regions" if found["regions"] else "Images"
    regions = "Frames: {frames:,} ({empty:,} with no region; the most in one is {most:,})"
    return [
        *([regions.format_map(found["regions"])] if found["regions"] else []),
        f"{noun}: {found['images']:,} ({found['unlabelled']:,} unlabelled)",
        *(f"{name.title()}: {_tally(found[name])}" for name in tallies),
        f"Model input: {image['width']}×{image['height']}, {kind}",
        *(_channel_line(image, index, *ends) for index, ends in enumerate(found["ranges"])),
        f"Unusable files: {len(found['unusable'])}",
        *(f"  {name}: {reason}" for name, reason in found["unusable"].items()),
        f"{drawn}{rows}: {found['picture']}",
    ]


def _channel_line(image: dict[str, Any], index: int, least: float, greatest: float) -> str:
    number = image["picked"][index] if image["picked"] else index
    line = f"  Channel {number}: {least:g} to {greatest:g} in a sample"
    if intensity := image["intensity"]:
        black, white = (intensity[end][index % len(intensity[end])] for end in ("black", "white"))
        line += f"; black is {black:g} and white {white:g}"
    return line


def _tally(counts: Mapping[str, int]) -> str:
    shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:_MOST_LISTED]]
    if len(counts) > _MOST_LISTED:
        shown.append(f"and {len(counts) - _MOST_LISTED:,} more")
    return ", ".join(shown) or "none"
