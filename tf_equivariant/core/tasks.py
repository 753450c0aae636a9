"""This process's place in a job that runs the same command several times, as its launcher says."""

import json
import os
from typing import NamedTuple

from tf_equivariant.core.errors import UserError


class Task(NamedTuple):
    rank: int = 0  # from 0, which is the chief's
    total: int = 1  # the job's number of tasks


def tensorflow_task() -> Task:
    """Returns the task that `TF_CONFIG` names, among its chief and workers; or the only one."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        if not cluster and "type" not in task:
            return Task()
        if not all(isinstance(addresses, list | dict) for addresses in cluster.values()):
            raise TypeError("each job needs a list of addresses")
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(cluster.get(job, [])))]
        return Task(tasks.index((task["type"], int(task["index"]))), len(tasks))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            'TF_CONFIG must be JSON such as {"cluster": {"worker": ["HOST:PORT", "HOST:PORT"]}, '
            '"task": {"type": "worker", "index": 0}}, with the task in the cluster'
        ) from error


def launched_task() -> Task:
    """Returns the task that `TF_CONFIG` names, or else Slurm's `srun`; or the only one."""
    if os.environ.get("TF_CONFIG"):
        return tensorflow_task()
    # A batch script runs once, yet has SLURM_NTASKS too. Only `srun` gives the step's count.
    rank, total = (os.environ.get(f"SLURM_{name}", "") for name in ("PROCID", "STEP_NUM_TASKS"))
    return Task(int(rank), int(total)) if rank.isdecimal() and total.isdecimal() else Task()
