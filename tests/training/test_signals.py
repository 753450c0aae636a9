import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.helpers import python
from tests.training.kills import compare


@pytest.mark.slow
def test_a_run_killed_in_saving_training_and_export_ends_as_an_undisturbed_one(tmp_path):
    training = ["trainers.aeae", "--preset", "paper", "--hidden-sizes", "200", "--batch-size", "32"]
    error, phases = compare(training, 800, 3, tmp_path)
    assert error < 1e-3 and phases["export"]
    assert not list(tmp_path.rglob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number):
    flags = ["--hidden-sizes", 8, "--minutes", 10, "--run-dir", "run", "--checkpoint-seconds", 2]
    command = python("-m", "trainers.ae", *flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (earlier := list(Path().glob("run/*/step-*"))):
            time.sleep(0.01)
        time.sleep(0.1)
        process.send_signal(number)
        err = process.communicate()[1]
    assert process.returncode == 128 + number
    step = int(re.search(r"saved at step ([\d,]+)\. The same", err)[1].replace(",", ""))
    saved = Path(f"run/checkpoints/step-{step:09d}.npz")
    assert saved.exists() and saved not in earlier
