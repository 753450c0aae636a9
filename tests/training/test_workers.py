import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import cut_short, fitted, pictures, python, refusal
from tf_equivariant.recipes import RECIPES, preset_config
from tf_equivariant.training.checkpoints import latest_checkpoint

EXACT = {
    "data": "set.npz",
    "optimizer": "sgd",
    "learning_rate": 0.02,
    "precision": "float32",
    "batch_size": 8,
    "clip_norm": 0.5,
    "l2": 1e-2,
    "steps": 4,
}


def exact(method):
    np.savez("set.npz", images=pictures(24, 16, 16), labels=np.arange(24) % 3)
    known, more = preset_config(method).flat(), {"hidden_sizes": [32], "sync_batch_norm": True}
    more |= {"patch_size": 32, "network_width": 4, "image_size": 16}
    return (
        EXACT | cut_short(method) | {name: value for name, value in more.items() if name in known}
    )


def in_process(method, name, **changes):
    places = {"run_dir": name, "export_dir": f"{name}-export"}
    config, figures = preset_config(method).replace(**{**exact(method), **places, **changes}), []
    fitted(config, lambda position, step_figures: figures.append(step_figures))
    return figures


def assert_same_weights(first, second):
    one, other = (latest_checkpoint(Path(run, "checkpoints")) for run in (first, second))
    assert one.position.step == other.position.step
    # Only a whole run fits the whitening.
    for name in (name for name in one.arrays if not name.startswith("model/whitening/")):
        np.testing.assert_allclose(one.arrays[name], other.arrays[name], 0, 1e-5, err_msg=name)


@pytest.fixture
def launch(network):
    """Starts two workers. Each has folders of its own, as it would on its own machine."""
    started = []

    def both(method, **changes):
        Path("settings.json").write_text(json.dumps({**exact(method), **changes}))
        for index in 0, 1:
            cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
            place = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            words = ["--config", "settings.json", "--run-dir", f"worker{index}"]
            command = python("-m", f"trainers.{method}", *words, "--export-dir", f"export{index}")
            environment = {**os.environ, "TF_CONFIG": json.dumps(place)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen([*network, *command], env=environment, **pipes))
        return started[-2:]

    yield both
    for process in started:
        process.kill()
        process.communicate()


def ending(process):
    _, err = process.communicate(timeout=240)
    return process.returncode, err


def wait_for_a_later_step(workers, step=0):
    def newest():
        return max((int(p.stem[5:]) for p in Path("worker0").glob("checkpoints/step-*")), default=0)

    while newest() <= step + 2:
        assert all(worker.poll() is None for worker in workers), [*map(ending, workers)]
        time.sleep(0.02)
    return newest()


@pytest.mark.slow
@pytest.mark.parametrize("method", RECIPES)
def test_two_devices_equal_one(method):
    assert in_process(method, "one")[-1]["gradient_norm"] > EXACT["clip_norm"]
    in_process(method, "two", replicas=2)
    assert_same_weights("one", "two")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aetv2", "aeae"])
def test_two_workers_equal_one_device_and_only_the_chief_writes(method, launch):
    workers = launch(method)
    in_process(method, "one")
    for status, err in map(ending, workers):
        assert status == 0, err
    assert_same_weights("one", "worker0")
    assert Path("export0/1").exists() and not [*Path().glob("worker1"), *Path().glob("export1")]


@pytest.mark.slow
def test_a_lost_worker_ends_the_other_and_the_same_commands_resume(launch):
    settings, step = {"steps": 300, "checkpoint_seconds": 0, "worker_timeout": 60}, 0
    for victim in 1, 0:
        workers = launch("dae", **settings)
        step = wait_for_a_later_step(workers, step)
        workers[victim].kill()
        status, err = ending(workers[1 - victim])
        assert status == 2 and "another worker" in err.splitlines()[-1], err
        assert "Traceback" not in err

    workers = launch("dae", **settings)
    wait_for_a_later_step(workers, step + 5)
    workers[1].terminate()
    for status, err in map(ending, workers):
        assert status == 128 + signal.SIGTERM, err

    for status, err in map(ending, launch("dae", **settings)):
        assert status == 0, err
    in_process("dae", "one", steps=300)
    assert_same_weights("one", "worker0")


def test_bad_placements_get_one_line(monkeypatch):
    assert "multiple of the 2" in refusal("trainers.ae", "--replicas", 2, "--batch-size", 7)
    monkeypatch.setenv("TF_CONFIG", "{'cluster'}")
    assert "TF_CONFIG must be JSON" in refusal("trainers.ae")
