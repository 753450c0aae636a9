"""Runs a command in a process of its own, so that its time and memory can be measured."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float  # of wall-clock time
    # Peak resident memory. On Linux it is never below the caller's, so keep the caller small.
    megabytes: float


def run_module(*words: object) -> Cost:
    """Runs `python -m WORDS...`, and raises an error if it fails."""
    command = [sys.executable, "-m", *map(str, words)]
    began = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.monotonic() - began, usage.ru_maxrss / 1_024)
