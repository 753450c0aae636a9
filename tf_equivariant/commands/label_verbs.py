"""The verbs that work with labels."""

from argparse import ArgumentParser, Namespace

from tf_equivariant.commands.console import Outcome, Run
from tf_equivariant.commands.feature_verbs import FEATURES_HELP


def classify(parser: ArgumentParser) -> Run:
    """Predict a label for each image that has none."""
    parser.add_argument("features", help=FEATURES_HELP)
    parser.add_argument(
        "--labels", help="a table of file name and label; by default the features' own"
    )
    parser.add_argument("--out", required=True, help="NAME.csv")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import classify

        done = classify(arguments.features, arguments.out, labels=arguments.labels)
        count, accuracy = sum(done["predicted"].values()), done["cross_validated_accuracy"]
        lines = [f"Wrote {count:,} predictions, from {done['labelled']:,} labels, to {done['out']}"]
        if accuracy is not None:
            lines.append(f"Cross-validated accuracy on the labelled images: {accuracy:.1%}")
        return done, lines

    return run


VERBS = (classify,)
