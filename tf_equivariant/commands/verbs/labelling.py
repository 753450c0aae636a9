"""The verbs that label a set of images from a few labelled examples."""

from pathlib import Path
from typing import Any

import tf_equivariant
from tf_equivariant.commands import flags
from tf_equivariant.commands.console import Outcome, Service, head_export_lines, skipped_note
from tf_equivariant.commands.flags import argument, switch, verb
from tf_equivariant.core.errors import counted

# A class whose recall is below this is pointed out, since the accuracy can hide it.
_LOW_RECALL = 0.5
_FEATURES_AND_TABLES = flags.together(
    flags.FEATURES,
    flags.OUT_TABLE,
    flags.label_table("; by default the labels in the feature file"),
)


@verb(
    argument("folder", "DIR", "a folder that `explore` or `cluster` wrote", type=Path),
    argument("--port", "N", "the port on this machine; by default a free one", type=int),
    switch("--no-browser", "only print the address, as for an SSH tunnel"),
    flags.METADATA,
    flags.MOVED_DATA,
    argument("--features", "FEATURES", "only for an earlier release's folder: those it clustered"),
)
def label(folder: Path, port: int | None, no_browser: bool, **given: Any) -> Service:
    """Label images in the browser, with a classifier that learns as you go."""
    from tf_equivariant.application.launch import Application

    application = Application(folder, port, **given)
    lines = [
        f"Labelling at {application.url}",
        f"Labels are saved as you go, in {application.labels}. Ctrl-C stops.",
    ]
    found = {"url": application.url, "port": application.port, "labels": str(application.labels)}
    return Service(found, lines, lambda: application.run(open_browser=not no_browser))


@verb(
    _FEATURES_AND_TABLES,
    argument("--count", "N", "images to choose", type=int, default=50),
    flags.SEED,
)
def suggest(**given: Any) -> Outcome:
    """Choose the images to label next (active learning)."""
    done = tf_equivariant.suggest(**given)
    images = counted(done["suggested"], "region" if done["regions"] else "image")
    return done, [f"Wrote {images} to label, the most useful first: {done['out']}"]


@verb(_FEATURES_AND_TABLES, flags.head_export("the classifier"))
def classify(**given: Any) -> Outcome:
    """Fit a classifier to your labels, and label the other images."""
    done = tf_equivariant.classify(**given)
    labels = counted(done["labelled"], "given label")
    predicted = counted(sum(done["predicted"].values()), "prediction")
    written = f"Wrote {labels} and {predicted} to {done['out']}"
    return done, [written, *_class_table(done), *_accuracy_lines(done), *head_export_lines(done)]


@verb(
    _FEATURES_AND_TABLES,
    argument("--sheet", "NAME.png", "draw the 50 most suspect images"),
    argument("--confusion", "NAME.png", "draw the confusion matrix"),
    flags.MOVED_DATA,
)
def audit(**given: Any) -> Outcome:
    """Rank labels by how likely they are to be wrong."""
    done = tf_equivariant.audit(**given)
    return done, [
        f"Wrote {counted(done['labelled'], 'label')}, the most suspect first: {done['out']}",
        f"A classifier fitted to the other labels disagrees with {done['disputed']:,} of them",
    ]


@verb(
    flags.model_and_data("split", model_help="an export from `classify` or `cluster`, or a URL"),
    flags.OUT_TABLE,
    flags.TIMEOUT,
)
def predict(model: str, timeout: float, **given: Any) -> Outcome:
    """Label new images with an exported classifier or clusters."""
    from tf_equivariant.exports.model import loaded

    done = tf_equivariant.predict(loaded(model, timeout), **given)
    predictions = counted(done["images"], "prediction")
    line = f"Wrote {predictions} to {done['out']}, with {counted(done['outliers'], 'outlier')}"
    return done, [line + skipped_note(done)]


@verb(
    argument("table", "TABLE.csv", "a table of labels, predictions or clusters"),
    argument("--data", "DIR", "the folder of images, which is not changed", required=True),
    argument("--out", "DIR", "for the new folders; nothing is replaced", required=True),
    switch("--copy", "make copies, not links"),
    flags.settings_of(flags.EVERY_SPLIT, flags.TABLE_COLUMNS),
)
def sort(**given: Any) -> Outcome:
    """Link or copy images into a folder for each label or cluster."""
    done = tf_equivariant.sort(**given)
    noun = ("crop",) if done["crops"] else ("copy", "copies") if given["copy"] else ("link",)
    written, folders = counted(done["written"], *noun), counted(len(done["folders"]), "folder")
    present = f"; {done['present']:,} already there" if done["present"] else ""
    return done, [f"Wrote {written} in {folders} of {done['out']}{present}"]


_REGION_TABLE = argument("table", "TABLE.csv", "a table of labels, predictions or clusters")
_LABEL_COLUMN = flags.settings_of(flags.EVERY_SPLIT, ["label_column"])


@verb(
    _REGION_TABLE,
    flags.OUT_TABLE,
    argument("--by", "COLUMN", "count for each value of this column, and not for each file"),
    argument("--metadata", "TABLE.csv", "a table that has that column, by file"),
    argument("--plot", "NAME.png", "the plot to draw; by default beside --out"),
    _LABEL_COLUMN,
)
def count(**given: Any) -> Outcome:
    """Count each label in each frame, well or day."""
    done = tf_equivariant.count(**given)
    totals = [f"{total:>9,}  {label}" for label, total in done["totals"].items()]
    return done, [
        f"Wrote {counted(done['rows'], 'row')} to {done['out']}, and {done['plot']}",
        *totals,
    ]


@verb(
    _REGION_TABLE,
    argument("--out", "NAME.json", "the file to write", required=True),
    argument("--data", "DIR", "the frames, if the table has no .frames.json beside it"),
    _LABEL_COLUMN,
)
def coco(**given: Any) -> Outcome:
    """Export labelled regions as COCO boxes."""
    done = tf_equivariant.coco(**given)
    boxes, frames = counted(done["annotations"], "box", "boxes"), counted(done["images"], "frame")
    return done, [f"Wrote {boxes} in {frames} to {done['out']}"]


def _class_table(done: dict[str, Any]) -> list[str]:
    lines = [f"{'Total':>9} {'Given':>9} {'Predicted':>9} {'Recall':>7}  Class"]
    for name, total in done["total"].items():
        given, recall = done["given"][name], done["recall"][name]
        shown = "-" if recall is None else f"{recall:.0%}"
        lines.append(f"{total:>9,} {given:>9,} {total - given:>9,} {shown:>7}  {name}")
    return [*lines, "Recall is cross-validated on the given labels, and takes them to be right."]


def _accuracy_lines(done: dict[str, Any]) -> list[str]:
    recalls = done["recall"]
    if reason := done["no_accuracy_because"]:
        lines = [f"No accuracy is given, since {reason}; to measure it, check a random sample."]
    else:
        accuracy, (low, high) = done["cross_validated_accuracy"], done["accuracy_interval"]
        mean_recall = sum(recall or 0 for recall in recalls.values()) / len(recalls)
        lines = [
            f"Cross-validated accuracy: {accuracy:.1%} (95% interval {low:.0%} to {high:.0%}); "
            f"mean recall: {mean_recall:.1%}"
        ]
    if weak := [name for name, recall in recalls.items() if (recall or 0) < _LOW_RECALL]:
        lines.append(
            f"These classes need more labels before their counts are used: {', '.join(weak)}"
        )
    return lines
