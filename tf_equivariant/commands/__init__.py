"""The command lines: `tf-equivariant VERB` here, and the trainers in `train` and `tune`.

The verbs are in `verbs/`, which says how to add one. `flags` declares what several commands share,
`console` prints results and errors, and `startup` configures TensorFlow.
"""

import argparse
from collections.abc import Sequence

from tf_equivariant.commands.console import Parser, console, show
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.commands.verbs import JOBS, VERBS, verb_name
from tf_equivariant.core.progress import status_line
from tf_equivariant.recipes import RECIPES


def main(argv: Sequence[str] | None = None) -> None:
    with console():
        prepare_tensorflow(keras=False)
        flags = vars(_parser().parse_args(argv))
        run, as_json = flags.pop("run"), flags.pop("json")
        with status_line():
            result, lines = run(**flags)
        show(result, lines, as_json)


def _parser() -> Parser:
    parser = Parser(
        "tf-equivariant",
        "%(prog)s VERB [options]",
        _overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    # argparse cannot group subcommands, so the overview lists them instead.
    verbs = parser.add_subparsers(
        prog=parser.prog, metavar="VERB", required=True, help=argparse.SUPPRESS
    )
    for name, declare in VERBS.items():
        verb = verbs.add_parser(name, description=declare.__doc__)
        verb.set_defaults(run=declare(verb))
        verb.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _overview() -> str:
    lines = ["Self-supervised image features, and tools that use them."]
    for job, verbs in JOBS.items():
        lines += ["", f"{job}:", *(f"  {verb_name(each):16}{each.__doc__}" for each in verbs)]
    lines += [
        "",
        "To see a verb's flags: tf-equivariant VERB --help",
        "To train a model:      python -m trainers.METHOD --help",
        f"The methods:           {', '.join(RECIPES)}",
    ]
    return "\n".join(lines)
