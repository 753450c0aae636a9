import contextlib
import os
import pty
import subprocess
import termios
from pathlib import Path

import pytest

from tests.helpers import python, run_listing_imports
from tf_equivariant.core import hardware

VERB = "tf_equivariant"


def imports(*words, **environment):
    """Returns a command's status, its notes, and which of the heavy packages it imported."""
    done, names = run_listing_imports("-m", *words, **environment)
    notes = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    return done.returncode, notes, {*names} & {"tensorflow", "keras"}


@pytest.mark.slow
def test_mistakes_are_refused_before_tensorflow_loads(trained, export, shapes, features):
    for words in (
        ["trainers.aetv2", "--data", "./absent"],
        ["trainers.aetv2", "--data", shapes, "--split", "test"],
        ["trainers.aetv2", "--labels", "absent.csv"],
        ["trainers.aetv2", "--run-dir", trained("aetv2") / "run", "--seed", 1],
        [VERB, "inspect", "./absent"],
        [VERB, "export", "absent"],
        [VERB, "embed", export, "--data", "./absent", "--out", "f.npz"],
        [VERB, "search", features, export, "absent.png"],
        [VERB, "align", export, "a.png", "b.png"],
    ):
        status, notes, heavy = imports(*words)
        assert (status, len(notes), heavy) == (2, 1, set()), words


@pytest.mark.slow
def test_cluster_needs_no_tensorflow_and_search_no_keras(export, shapes, features):
    assert imports(VERB, "cluster", features, "--clusters", 3, "--out", "c") == (0, [], set())
    query = shapes / "bar/bar00.png"
    assert imports(VERB, "search", features, export, query) == (0, [], {"tensorflow"})


@pytest.fixture
def driver(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4 (UUID: GPU-1)'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
def test_a_card_that_tensorflow_cannot_use_is_named(export, shapes, features, monkeypatch):
    # No card has this number, so that TensorFlow has none on any machine.
    words = VERB, "search", features, export, shapes / "bar/bar00.png"
    (warning,) = imports(*words, CUDA_VISIBLE_DEVICES="99")[1]
    assert "NVIDIA L4, so the CPU" in warning and "[gpu]" in warning
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert hardware.unused_card() is None


def test_devices_are_named(monkeypatch):
    assert hardware.describe_devices().startswith("the CPU (")
    monkeypatch.setattr(hardware, "_gpu_details", lambda: [{"device_name": "NVIDIA L4"}] * 2)
    assert hardware.describe_devices() == "2 × NVIDIA L4"


@pytest.mark.slow
def test_a_terminal_shows_the_work_and_then_only_the_result(export, shapes, features):
    terminal, child = pty.openpty()
    termios.tcsetwinsize(child, (24, 80))
    command = python("-m", VERB, "search", features, export, shapes / "bar/bar00.png")
    with subprocess.Popen(command, stdout=child, stderr=child):
        os.close(child)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(terminal, 4_096):
                shown += chunk
    os.close(terminal)
    *status, blank, first = shown.decode().split("\r\n")[0].split("\r")
    assert status[1].startswith("working...") and "loading TensorFlow..." in "".join(status)
    assert not blank.strip() and first.endswith("bar00.png")


def test_blas_is_told_not_to_spin_before_numpy_loads():
    _, names = run_listing_imports("-c", "import tf_equivariant.commands")
    assert names.index("tf_equivariant.commands.startup") < names.index("numpy")
