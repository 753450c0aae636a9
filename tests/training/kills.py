"""Kills a training run at random moments, and compares its features with an undisturbed run's."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_equivariant import load


def compare(
    training: Sequence[str], steps: int, kills: int, folder: Path, seed: int = 0
) -> tuple[float, Counter[str]]:
    """Returns the features' relative error, and how many kills came in each phase.

    Args:
        training: The trainer's module and flags, apart from the budget and the folders.
        steps: The budget.
        kills: How many times to send SIGKILL. A quarter come during the export.
        folder: An empty folder.
        seed: Decides the moments.
    """

    def start(name: str) -> subprocess.Popen[bytes]:
        places = ["--run-dir", f"{folder}/{name}", "--export-dir", f"{folder}/{name}/export"]
        budget = ["--steps", str(steps), "--checkpoint-seconds", "0.1"]
        command = [sys.executable, "-m", *training, *places, *budget]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    run, moments, phases = folder / "killed", random.Random(seed), Counter[str]()
    late = -(-kills // 4)
    for number in range(kills):
        phase = "export" if number >= kills - late else ("saving", "training")[number % 2]
        pattern = {"export": "export/.partial-*", "saving": "checkpoints/.partial-*"}.get(
            phase, "checkpoints/step-*"
        )
        old, process = set(run.glob(pattern)), start("killed")
        while process.poll() is None and not set(run.glob(pattern)) - old:
            time.sleep(0.001)
        if phase == "training":
            time.sleep(moments.uniform(0, 0.5))
        process.kill()
        phases[phase if process.wait() == -signal.SIGKILL else "missed"] += 1

    runs = "killed", "undisturbed"
    for name in runs:
        if status := start(name).wait():
            raise RuntimeError(f"the {name} run ended with status {status}")
    images = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 1), np.uint8)
    found, wanted = (load(folder / name / "export").encode(images) for name in runs)
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)), phases
