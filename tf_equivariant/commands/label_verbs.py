"""The verbs that work with labels."""

from argparse import ArgumentParser, Namespace
from typing import Any

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run, skipped_note
from tf_equivariant.commands.feature_verbs import (
    FEATURES_HELP,
    LABELS_HELP,
    MOVED_HELP,
    add_head_flags,
    head_lines,
    options,
)
from tf_equivariant.commands.flags import (
    DATA_HELP,
    TABLE_COLUMNS,
    add_reading,
    add_table_columns,
    given_settings,
)
from tf_equivariant.core.errors import counted

# A class whose recall is below this is pointed out, since the accuracy can hide it.
_LOW_RECALL = 0.5


def _add_tables(parser: ArgumentParser) -> None:
    parser.add_argument("features", nargs="+", help=FEATURES_HELP)
    parser.add_argument("--labels", help=f"{LABELS_HELP}; by default the features' own")
    add_table_columns(parser)
    parser.add_argument("--out", required=True, help="NAME.csv")


def suggest(parser: ArgumentParser) -> Run:
    """Choose the images to label next."""
    _add_tables(parser)
    parser.add_argument("--count", type=int, default=50, help="how many [50]")
    parser.add_argument("--seed", type=int, default=0)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import suggest

        names = ("out", "count", "labels", "seed", *TABLE_COLUMNS)
        done = suggest(arguments.features, **options(arguments, *names))
        images = counted(done["suggested"], "image")
        return done, [f"Wrote {images} to label, the best first: {done['out']}"]

    return run


def audit(parser: ArgumentParser) -> Run:
    """Rank labels by how likely they are to be wrong."""
    _add_tables(parser)
    parser.add_argument("--sheet", metavar="NAME.png", help="draw the 50 most suspect")
    parser.add_argument("--confusion", metavar="NAME.png", help="draw the confusion matrix")
    parser.add_argument("--data", help=MOVED_HELP)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import audit

        names = ("out", "labels", "sheet", "confusion", "data", *TABLE_COLUMNS)
        done = audit(arguments.features, **options(arguments, *names))
        return done, [
            "Wrote {labelled:,} labels, the most suspect first: {out}".format_map(done),
            "For {disputed:,} of them, the others suggest another label".format_map(done),
        ]

    return run


def classify(parser: ArgumentParser) -> Run:
    """Predict a label for each image that has none."""
    _add_tables(parser)
    add_head_flags(parser, "the classifier")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import classify

        names = ("out", "labels", "model", "export_dir", *TABLE_COLUMNS)
        done = classify(arguments.features, **options(arguments, *names))
        given = counted(done["labelled"], "given label")
        predicted = counted(sum(done["predicted"].values()), "prediction")
        written = f"Wrote {given} and {predicted} to {done['out']}"
        return done, [written, *_class_table(done), *_accuracy_lines(done), *head_lines(done)]

    return run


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


def predict(parser: ArgumentParser) -> Run:
    """Label images, with an export that has a classifier or clusters on top."""
    names = ("split", "data_dir", "intensity_range", "frames", "keep_masks", "strict")
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--out", required=True, help="NAME.csv")
    add_reading(parser, names)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import predict
        from tf_equivariant.exports.model import loaded

        model = loaded(arguments.model, arguments.timeout)
        done = predict(model, arguments.data, arguments.out, **given_settings(arguments, names))
        predictions = counted(done["images"], "prediction")
        line = f"Wrote {predictions} to {done['out']}, with {counted(done['outliers'], 'outlier')}"
        return done, [line + skipped_note(done)]

    return run


def sort(parser: ArgumentParser) -> Run:
    """Make a folder of links for each label or cluster. Nothing is moved or replaced."""
    parser.add_argument("table", help="a CSV of labels, predictions or clusters")
    parser.add_argument("--data", required=True, help="the folder of images")
    parser.add_argument("--out", required=True, help="a folder")
    parser.add_argument("--copy", action="store_true", help="make copies, not links")
    add_table_columns(parser)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import sort

        done = sort(arguments.table, **options(arguments, "data", "out", "copy", *TABLE_COLUMNS))
        kind = ("copy", "copies") if arguments.copy else ("link",)
        written, folders = counted(done["written"], *kind), counted(len(done["folders"]), "folder")
        line = f"Wrote {written} in {folders} of {done['out']}"
        return done, [line + f"; {done['present']:,} already there" * bool(done["present"])]

    return run


VERBS = (suggest, audit, classify, predict, sort)
