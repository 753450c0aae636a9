"""Fixtures for the tests, and for the examples in the package's docstrings."""

import os
import re
import shutil
import subprocess

from tf_equivariant.commands.startup import prepare_tensorflow

# Each worker has a core, and pools of more threads would only wait for one another.
if "PYTEST_XDIST_WORKER" in os.environ:
    for variable in "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS":
        os.environ.setdefault(variable, "1")
prepare_tensorflow()

import numpy as np  # noqa: E402
import pytest  # noqa: E402
import tensorflow as tf  # noqa: E402
from filelock import FileLock  # noqa: E402

from tests.helpers import cut_short, texture, tiny, write_shapes  # noqa: E402
from tests.tiny_pretrained import write_dinov2  # noqa: E402
from tf_equivariant import embed  # noqa: E402
from tf_equivariant.training.trainer import train  # noqa: E402

# These are programs, which `--doctest-modules` would run by importing them.
collect_ignore = [
    "tf_equivariant/__main__.py",
    "tests/exports/cpp_loader.py",
    "tests/exports/real_client.py",
    "tests/exports/replay.py",
]

# Devices can be set up only before the first op, and some tests need two.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_itemcollected(item):
    """Marks as slow the docstrings whose examples need a trained model."""
    if isinstance(item, pytest.DoctestItem) and '"exported_models/' in item.dtest.docstring:
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TF_EQUIVARIANT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _files_for_examples(request, _own_folder):
    """Puts in the working folder whichever of these a docstring's example names."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    source = "".join(example.source for example in request.node.dtest.examples)
    if '"photos' in source:
        shutil.copytree(request.getfixturevalue("shapes"), "photos")
    if '"features.npz"' in source:
        shutil.copy(request.getfixturevalue("features"), "features.npz")
    for method in re.findall(r'"exported_models/(aetv2|aeae|posefree|aligner)"', source):
        export = request.getfixturevalue("trained")(method) / "export"
        shutil.copytree(export, f"exported_models/{method}", dirs_exist_ok=True)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """From a name and a function that fills a folder, to that folder. Processes share the work."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder(name, fill):
        path = root / "once" / name
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.with_suffix(".done").exists():
                fill(path)
                path.with_suffix(".done").touch()
        return path

    return folder


@pytest.fixture(scope="session")
def shapes(once):
    """A folder of 60 colour pictures of mixed sizes, in three classes."""
    return once("shapes", write_shapes)


@pytest.fixture(scope="session")
def trained(once, shapes):
    """From a method to the folder that holds its `run` and `export`.

    Each has had 3 steps on `shapes`; but the aligner, which must work, has had 60 on two textures.
    """

    def fill(path):
        changes = {"data": str(shapes), "image_size": (12, 16)}
        if path.name == "aligner":
            np.savez(path / "data.npz", images=[texture(128, 128, seed) for seed in (100, 101)])
            changes = {"data": str(path / "data.npz"), "image_size": (128, 128), "steps": 60}
        train(tiny(path.name, path, **changes))

    return lambda method: once(method, fill)


@pytest.fixture(scope="session")
def export(trained):
    return trained("aetv2") / "export"


@pytest.fixture(scope="session")
def joined(once, shapes):
    """The folder of a run and an export of AETv2, joined to a tiny DINOv2."""

    def fill(path):
        changes = {"pretrained": str(write_dinov2(path / "encoder")), **cut_short("aetv2")}
        train(tiny("aetv2", path, data=str(shapes), image_size=(12, 12), **changes))

    return once("joined", fill)


@pytest.fixture(scope="session")
def aligner(trained):
    return trained("aligner") / "export"


@pytest.fixture(scope="session")
def features(once, export, shapes):
    return once("features", lambda path: embed(export, shapes, path / "f.npz")) / "f.npz"


@pytest.fixture
def network():
    """A prefix for commands that puts them in one network that has only loopback.

    Workers and TF Serving listen on every interface, whatever address they are given.
    """
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("a private network needs unshare, nsenter and ip")
    command = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"up\n":
            pytest.skip("this system allows no private network")
        yield ["nsenter", "--preserve-credentials", "-U", "-n", "-t", str(holder.pid)]
