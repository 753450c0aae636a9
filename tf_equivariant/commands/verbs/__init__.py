"""The verbs of `tf-equivariant`, by job.

To add a verb, write a function in its job's module, declare its flags with `flags.verb`, and name
it in `JOBS`. Its docstring is its line in `--help`, and it returns an `Outcome`. So that `--help`
is quick, it calls the package's lazy public names, or does its own imports.
"""

from tf_equivariant.commands.verbs.exploring import explore, inspect
from tf_equivariant.commands.verbs.features import assign, cluster, duplicates, embed, search
from tf_equivariant.commands.verbs.labelling import (
    audit,
    classify,
    coco,
    count,
    label,
    predict,
    sort,
    suggest,
)
from tf_equivariant.commands.verbs.models import (
    equivariance,
    evaluate,
    export,
    probe,
    serving_config,
)
from tf_equivariant.commands.verbs.registration import align, register, upright

JOBS = {
    "Explore a set of images": [explore, inspect],
    "Compute and search features": [embed, search, duplicates],
    "Cluster": [cluster, assign],
    "Label": [label, suggest, classify, audit, predict, sort],
    "Count and export regions": [count, coco],
    "Register images": [align, register, upright],
    "Evaluate a model": [evaluate, probe, equivariance],
    "Export and serve": [export, serving_config],
}
VERBS = {verb.name: verb for verbs in JOBS.values() for verb in verbs}
