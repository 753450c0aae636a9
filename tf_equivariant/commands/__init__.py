"""The `tf-equivariant` command line."""

from collections.abc import Sequence

from tf_equivariant.commands import (
    duplicates,
    explore,
    feature_verbs,
    label_verbs,
    model_verbs,
    scoring_verbs,
)
from tf_equivariant.commands import registration_verbs as align
from tf_equivariant.commands.console import Parser, console, show
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.progress import status_line

# A verb declares its arguments on a parser, and returns the function that runs it. That function
# does its own imports, so that --help answers at once.
VERBS = {
    declare.__name__.replace("_", "-"): declare
    for group in (
        explore,
        model_verbs,
        feature_verbs,
        duplicates,
        label_verbs,
        align,
        scoring_verbs,
    )
    for declare in group.VERBS
}


def main(argv: Sequence[str] | None = None) -> None:
    with console():
        prepare_tensorflow(keras=False)
        description = "Uses the models that `python -m trainers.METHOD` trains."
        parser = Parser("tf-equivariant", description=description)
        verbs = parser.add_subparsers(metavar="VERB", required=True)
        for name, declare in VERBS.items():
            verb = verbs.add_parser(name, help=declare.__doc__, description=declare.__doc__)
            verb.set_defaults(run=declare(verb))
            verb.add_argument("--json", action="store_true", help="print the result as JSON")
        arguments = parser.parse_args(argv)
        with status_line():
            result, lines = arguments.run(arguments)
        show(result, lines, arguments.json)
