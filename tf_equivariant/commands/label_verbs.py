"""The verbs that work with labels."""

from argparse import ArgumentParser, Namespace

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
    add_reading,
    given_settings,
)


def _add_tables(parser: ArgumentParser) -> None:
    parser.add_argument("features", nargs="+", help=FEATURES_HELP)
    parser.add_argument("--labels", help=f"{LABELS_HELP}; by default the features' own")
    parser.add_argument("--out", required=True, help="NAME.csv")


def suggest(parser: ArgumentParser) -> Run:
    """Choose the images to label next."""
    _add_tables(parser)
    parser.add_argument("--count", type=int, default=50, help="how many [50]")
    parser.add_argument("--seed", type=int, default=0)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import suggest

        done = suggest(arguments.features, **options(arguments, "out", "count", "labels", "seed"))
        return done, ["Wrote {suggested:,} images to label, the best first: {out}".format_map(done)]

    return run


def audit(parser: ArgumentParser) -> Run:
    """Rank labels by how likely they are to be wrong."""
    _add_tables(parser)
    parser.add_argument("--sheet", metavar="NAME.png", help="draw the 50 most suspect")
    parser.add_argument("--confusion", metavar="NAME.png", help="draw the confusion matrix")
    parser.add_argument("--data", help=MOVED_HELP)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import audit

        names = ("out", "labels", "sheet", "confusion", "data")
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

        names = ("out", "labels", "model", "export_dir")
        done = classify(arguments.features, **options(arguments, *names))
        count, accuracy = sum(done["predicted"].values()), done["cross_validated_accuracy"]
        lines = [f"Wrote {count:,} predictions, from {done['labelled']:,} labels, to {done['out']}"]
        if accuracy is not None:
            lines.append(f"Cross-validated accuracy on the labelled images: {accuracy:.1%}")
        return done, lines + head_lines(done)

    return run


def predict(parser: ArgumentParser) -> Run:
    """Label images, with an export that has a classifier or clusters on top."""
    names = ("split", "data_dir", "intensity_range", "frames", "strict")
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--out", required=True, help="NAME.csv")
    add_reading(parser, names)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import predict
        from tf_equivariant.artifacts.model import loaded

        model = loaded(arguments.model, arguments.timeout)
        done = predict(model, arguments.data, arguments.out, **given_settings(arguments, names))
        line = "Wrote {images:,} predictions to {out}; {outliers:,} are outliers".format_map(done)
        return done, [line + skipped_note(done)]

    return run


def sort(parser: ArgumentParser) -> Run:
    """Make a folder of links for each label or cluster. Nothing is moved or replaced."""
    parser.add_argument("table", help="a CSV of labels, predictions or clusters")
    parser.add_argument("--data", required=True, help="the folder of images")
    parser.add_argument("--out", required=True, help="a folder")
    parser.add_argument("--copy", action="store_true", help="make copies, not links")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import sort

        done = sort(arguments.table, **options(arguments, "data", "out", "copy"))
        kind = "copies" if arguments.copy else "links"
        line = (
            f"Wrote {done['written']:,} {kind} in {len(done['folders']):,} folders of {done['out']}"
        )
        return done, [line + f"; {done['present']:,} were there already" * bool(done["present"])]

    return run


VERBS = (suggest, audit, classify, predict, sort)
