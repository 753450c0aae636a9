"""The command lines: `tf-equivariant VERB` here, and the trainers and the tuner in `train`.

The verbs are in `verbs/`, which says how to add one. `flags` declares what several commands share,
`console` prints results and errors, and `startup` configures TensorFlow.
"""

import argparse
import json
from collections.abc import Sequence

from tf_equivariant.commands.console import Parser, Service, console, show
from tf_equivariant.commands.flags import JSON, together
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.commands.verbs import JOBS, VERBS
from tf_equivariant.core.progress import status_line
from tf_equivariant.recipes import RECIPES


def main(argv: Sequence[str] | None = None) -> None:
    with console():
        prepare_tensorflow(keras=False)
        flags = vars(_parser().parse_args(argv))
        run, as_json = flags.pop("run"), flags.pop("json")
        with status_line():
            outcome = run(**flags)
        if isinstance(outcome, Service):
            # A program that waits for the first line gets all of the result in it.
            show(None, [json.dumps(outcome.result)] if as_json else outcome.lines, as_json=False)
            outcome.run()
        else:
            result, lines = outcome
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
    for name, verb in VERBS.items():
        own = verbs.add_parser(name, description=verb.run.__doc__, **verb.texts)
        together(*verb.flags, JSON)(own)
        own.set_defaults(run=verb.run)
    return parser


def _overview() -> str:
    lines = ["Self-supervised image features, and tools that use them."]
    for job, verbs in JOBS.items():
        lines += ["", f"{job}:", *(f"  {each.name:16}{each.run.__doc__}" for each in verbs)]
    lines += [
        "",
        "To see a verb's flags: tf-equivariant VERB --help",
        "To train a model:      python -m trainers.METHOD --help",
        f"The methods:           {', '.join(RECIPES)}",
    ]
    return "\n".join(lines)
