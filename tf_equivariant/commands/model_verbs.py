"""The verbs that work on data, runs and exports."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run, skipped_note
from tf_equivariant.commands.flags import (
    DATA_HELP,
    EVERY_SPLIT,
    TABLE_COLUMNS,
    add_reading,
    add_settings,
    given_settings,
)
from tf_equivariant.core.errors import counted
from tf_equivariant.core.paths import Guard
from tf_equivariant.core.settings import TrainingSettings
from tf_equivariant.core.storage import check_picture_name
from tf_equivariant.recipes import RECIPES, preset_config

_PICTURE = Path("inspect.png")


def inspect(parser: ArgumentParser) -> Run:
    """Count and check images, and draw what training does to them."""
    names = {*dataclasses.asdict(EVERY_SPLIT)}
    parser.add_argument("data", help=DATA_HELP)
    parser.add_argument("--method", default="aetv2", help=f"{', '.join(RECIPES)} [aetv2]")
    parser.add_argument("--preset", default="fast", help="[fast]")
    parser.add_argument("--out", type=Path, help="the picture [inspect.png]")
    add_settings(parser, EVERY_SPLIT, names - {"data"})
    parser.epilog = "It also takes --seed and the method's own flags, such as --crop-area."
    for recipe in RECIPES.values():
        for group in recipe.presets["fast"].model, recipe.presets["fast"].training:
            wanted = (
                {"seed"} if isinstance(group, TrainingSettings) else {*dataclasses.asdict(group)}
            )
            add_settings(parser, group, wanted - names, listed=False)
            names |= wanted

    def run(arguments: Namespace) -> Outcome:
        config = preset_config(arguments.method, arguments.preset)
        config = config.replace(**{"split": "all", **given_settings(arguments, names)})
        guard = Guard(config.data.data, config.data.labels)
        out = guard.named(arguments.out) if arguments.out else guard.chosen(_PICTURE)
        check_picture_name(out)
        from tf_equivariant.data.loading import source_kind

        source_kind(config.data.data)
        from tf_equivariant.training.inspection import inspect_data

        found = inspect_data(config, out)
        return found, _inspection_lines(found)

    return run


def _inspection_lines(found: dict[str, Any]) -> list[str]:
    image, tallies = found["image"], ["splits", "classes", "sizes", "modes", "types", "axes"]
    tallies += ["frames"] * (found["frames"].keys() != {"1"})
    channels, intensity = image["channels"], image["intensity"]
    apart = channels > 1 and not image["colour"]
    kind = f"{channels} channels" if apart else "grey" if channels == 1 else "colour"
    lines = [
        f"Images: {found['images']:,} ({found['unlabelled']:,} unlabelled)",
        *(f"{name.title()}: {_counts(found[name])}" for name in tallies),
        f"Model input: {image['width']}×{image['height']}, {kind}",
    ]
    for place, (least, greatest) in enumerate(found["ranges"]):
        number = image["picked"][place] if image["picked"] else place
        lines.append(f"  Channel {number}: {least:g} to {greatest:g} in a sample")
        if intensity:
            black, white = (
                intensity[end][place % len(intensity[end])] for end in ("black", "white")
            )
            lines[-1] += f"; black is {black:g} and white {white:g}"
    rows = "their training views, and each channel" if apart else "and their training views"
    return [
        *lines,
        f"Unusable files: {len(found['unusable'])}",
        *(f"  {name}: {reason}" for name, reason in found["unusable"].items()),
        f"Images (top row){', ' if apart else ' '}{rows}: {found['picture']}",
    ]


def embed(parser: ArgumentParser) -> Run:
    """Write the features of a set of images."""
    reading = ("data_dir", "intensity_range", "frames", "strict", "keep_masks")
    names = ("split", "labels", *TABLE_COLUMNS, *reading)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--out", required=True, help="NAME.npz, or NAME.csv")
    parser.add_argument("--projector", metavar="DIR", help="also write TensorBoard projector files")
    parser.add_argument("--shard", metavar="K/N", help="only the Kth of N parts, counted from 1")
    parser.add_argument("--precision", default="float32", help="float32 or bfloat16 [float32]")
    add_reading(parser, names)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import embed
        from tf_equivariant.exports.model import loaded

        model = loaded(arguments.model, arguments.timeout)
        options = given_settings(arguments, names)
        options |= {name: vars(arguments)[name] for name in ("projector", "shard", "precision")}
        done = embed(model, arguments.data, arguments.out, **options)
        shape = f"{done['images']:,} × {done['dimensions']:,}"
        return done, [f"Wrote {shape} features to {done['out']}{skipped_note(done)}"]

    return run


def upright(parser: ArgumentParser) -> Run:
    """Write each image's pose, and the image centred and upright."""
    names = ("split", "data_dir", "intensity_range", "frames", "strict", "keep_masks")
    parser.add_argument("model", help=f"a pose-free model: {MODEL_HELP}")
    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--out", required=True, help="a folder for poses.csv and the images")
    add_reading(parser, names)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant.data.loading import source_kind
        from tf_equivariant.exports.model import loaded

        model = loaded(arguments.model, arguments.timeout)
        source_kind(arguments.data)
        from tf_equivariant import upright

        done = upright(model, arguments.data, arguments.out, **given_settings(arguments, names))
        line = (
            f"Wrote poses.csv and {counted(done['images'], 'image')} in {done['out']}; "
            f"{counted(done['unsure'], 'pose is', 'poses are')} unsure"
        )
        return done, [line + skipped_note(done)]

    return run


def export(parser: ArgumentParser) -> Run:
    """Export a run's newest checkpoint."""
    parser.add_argument("run_dir", type=Path, help="a run folder, finished or not")
    parser.add_argument("--export-dir", type=Path, help="by default as for the trainer")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant.training.run_folder import RunFolder

        RunFolder(arguments.run_dir).record()
        from tf_equivariant.training.trainer import export_run

        version = export_run(arguments.run_dir, arguments.export_dir)
        return {"export": str(version.resolve())}, [f"Export: {version}"]

    return run


def serving_config(parser: ArgumentParser) -> Run:
    """Write TF Serving's configuration, and print the commands that start it."""
    parser.add_argument("model", type=Path, help="an export folder, or one version in it")
    parser.add_argument("--out", type=Path, default="serving", help="a folder [serving]")
    parser.add_argument("--name", help="the model's name in URLs; by default its folder's")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant.exports.serving import write_serving_config

        made = write_serving_config(arguments.model, arguments.out, arguments.name)
        return made, [
            f"Wrote models.config and batching.config in {arguments.out}. "
            "Start either of these; both serve this machine only.",
            f"  {made['docker']}",
            f"    The model is then at {made['url']}",
            f"  {made['server']}",
            f"    The model is then at {made['server_url']}",
        ]

    return run


def _counts(counts: Mapping[str, int], most: int = 12) -> str:
    shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:most]]
    more = [f"and {len(counts) - most:,} more"] if len(counts) > most else []
    return ", ".join(shown + more) or "none"


VERBS = (inspect, embed, upright, export, serving_config)
