"""The verbs of `tf-equivariant`, in a module for each job.

To add a verb, write a function in its job's module and name it in `JOBS`. Its docstring is its line
in `--help`. It declares its flags on a parser, and returns a function that receives them as
keywords and returns an `Outcome`. That function does its own imports, so that `--help` is quick.
"""

from argparse import ArgumentParser
from collections.abc import Callable

from tf_equivariant.commands.console import Run
from tf_equivariant.commands.verbs.clustering import assign, cluster
from tf_equivariant.commands.verbs.evaluation import equivariance, evaluate, probe
from tf_equivariant.commands.verbs.exploring import explore, inspect
from tf_equivariant.commands.verbs.exports import export, serving_config
from tf_equivariant.commands.verbs.features import duplicates, embed, search
from tf_equivariant.commands.verbs.labelling import audit, classify, predict, sort, suggest
from tf_equivariant.commands.verbs.registration import align, register, upright

Verb = Callable[[ArgumentParser], Run]

JOBS: dict[str, list[Verb]] = {
    "Explore a set of images": [explore, inspect],
    "Compute and search features": [embed, search, duplicates],
    "Cluster": [cluster, assign],
    "Label": [suggest, classify, audit, predict, sort],
    "Register images": [align, register, upright],
    "Evaluate a model": [evaluate, probe, equivariance],
    "Export and serve": [export, serving_config],
}


def verb_name(verb: Verb) -> str:
    return verb.__name__.replace("_", "-")


VERBS = {verb_name(verb): verb for verbs in JOBS.values() for verb in verbs}
