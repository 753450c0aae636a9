"""The verbs that label a set of images from a few labelled examples."""

from argparse import ArgumentParser
from typing import Any

from tf_equivariant.commands.console import Outcome, Run, head_export_lines, skipped_note
from tf_equivariant.commands.flags import (
    EVERY_SPLIT,
    TABLE_COLUMNS,
    add_features,
    add_head_export,
    add_labels,
    add_model_and_data,
    add_moved_data,
    add_seed,
    add_settings,
    add_timeout,
)
from tf_equivariant.core.errors import counted

# A class whose recall is below this is pointed out, since the accuracy can hide it.
_LOW_RECALL = 0.5


def suggest(parser: ArgumentParser) -> Run:
    """Choose the images to label next (active learning)."""
    _add_features_and_tables(parser)
    parser.add_argument("--count", type=int, default=50, metavar="N", help="images to choose [50]")
    add_seed(parser)

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import suggest

        done = suggest(**flags)
        images = counted(done["suggested"], "image")
        return done, [f"Wrote {images} to label, the most useful first: {done['out']}"]

    return run


def classify(parser: ArgumentParser) -> Run:
    """Fit a classifier to your labels, and label the other images."""
    _add_features_and_tables(parser)
    add_head_export(parser, "the classifier")

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import classify

        done = classify(**flags)
        given = counted(done["labelled"], "given label")
        predicted = counted(sum(done["predicted"].values()), "prediction")
        written = f"Wrote {given} and {predicted} to {done['out']}"
        return done, [
            written,
            *_class_table(done),
            *_accuracy_lines(done),
            *head_export_lines(done),
        ]

    return run


def audit(parser: ArgumentParser) -> Run:
    """Rank labels by how likely they are to be wrong."""
    _add_features_and_tables(parser)
    parser.add_argument("--sheet", metavar="NAME.png", help="draw the 50 most suspect images")
    parser.add_argument("--confusion", metavar="NAME.png", help="draw the confusion matrix")
    add_moved_data(parser)

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import audit

        done = audit(**flags)
        return done, [
            f"Wrote {counted(done['labelled'], 'label')}, the most suspect first: {done['out']}",
            f"A classifier fitted to the other labels disagrees with {done['disputed']:,} of them",
        ]

    return run


def predict(parser: ArgumentParser) -> Run:
    """Label new images with an exported classifier or clusters."""
    add_model_and_data(
        parser, "split", model_help="an export from `classify` or `cluster`, or a URL"
    )
    parser.add_argument("--out", required=True, metavar="NAME.csv", help="the table to write")
    add_timeout(parser)

    def run(model: str, timeout: float, **flags: Any) -> Outcome:
        from tf_equivariant import predict
        from tf_equivariant.exports.model import loaded

        done = predict(loaded(model, timeout), **flags)
        predictions = counted(done["images"], "prediction")
        line = f"Wrote {predictions} to {done['out']}, with {counted(done['outliers'], 'outlier')}"
        return done, [line + skipped_note(done)]

    return run


def sort(parser: ArgumentParser) -> Run:
    """Link or copy images into a folder for each label or cluster."""
    add = parser.add_argument
    add("table", metavar="TABLE.csv", help="a table of labels, predictions or clusters")
    add("--data", required=True, metavar="DIR", help="the folder of images, which is not changed")
    add("--out", required=True, metavar="DIR", help="for the new folders; nothing is replaced")
    add("--copy", action="store_true", help="make copies, not links")
    add_settings(parser, EVERY_SPLIT, TABLE_COLUMNS)

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import sort

        done = sort(**flags)
        noun = ("copy", "copies") if flags["copy"] else ("link",)
        written, folders = counted(done["written"], *noun), counted(len(done["folders"]), "folder")
        present = f"; {done['present']:,} already there" if done["present"] else ""
        return done, [f"Wrote {written} in {folders} of {done['out']}{present}"]

    return run


def _add_features_and_tables(parser: ArgumentParser) -> None:
    add_features(parser)
    parser.add_argument("--out", required=True, metavar="NAME.csv", help="the table to write")
    add_labels(parser, "; by default the labels in the feature file")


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
