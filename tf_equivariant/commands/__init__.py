"""The `tf-equivariant` command line."""

from collections.abc import Sequence

from tf_equivariant.commands import align, feature_verbs, model_verbs, scoring_verbs
from tf_equivariant.commands.console import Parser, console, show

# A verb declares its arguments on a parser, and returns the function that runs it. That function
# does its own imports, so that --help answers at once.
VERBS = {
    "inspect": model_verbs.inspect,
    "embed": model_verbs.embed,
    "evaluate": feature_verbs.evaluate,
    "cluster": feature_verbs.cluster,
    "assign": feature_verbs.assign,
    "search": feature_verbs.search,
    "duplicates": feature_verbs.duplicates,
    "classify": feature_verbs.classify,
    "align": align.align,
    "probe": scoring_verbs.probe,
    "equivariance": scoring_verbs.equivariance,
    "export": model_verbs.export,
    "serving-config": model_verbs.serving_config,
}


def main(argv: Sequence[str] | None = None) -> None:
    with console():
        description = "Uses the models that `python -m trainers.METHOD` trains."
        parser = Parser("tf-equivariant", description=description)
        verbs = parser.add_subparsers(metavar="VERB", required=True)
        for name, declare in VERBS.items():
            verb = verbs.add_parser(name, help=declare.__doc__, description=declare.__doc__)
            verb.set_defaults(run=declare(verb))
            verb.add_argument("--json", action="store_true", help="print the result as JSON")
        arguments = parser.parse_args(argv)
        result, lines = arguments.run(arguments)
        show(result, lines, arguments.json)
