import functools
import os
import shutil
import subprocess

import numpy as np
import pytest

from tf_equivariant.commands.console import start_tensorflow

start_tensorflow()

import tensorflow as tf  # noqa: E402

from tests.helpers import texture, tiny, write_shapes  # noqa: E402
from tf_equivariant import embed  # noqa: E402
from tf_equivariant.training.trainer import train  # noqa: E402

# Devices can be set up only before the first op, and some tests need two.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TF_EQUIVARIANT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder of 60 colour pictures of mixed sizes, in three classes."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shapes):
    """From a method to the folder that holds its `run` and `export`, after 3 steps on `shapes`."""

    @functools.cache
    def folder(method):
        path = tmp_path_factory.mktemp(method)
        train(tiny(method, path, data=str(shapes), image_size=(12, 16)))
        return path

    return folder


@pytest.fixture(scope="session")
def export(trained):
    return trained("aetv2") / "export"


@pytest.fixture(scope="session")
def aligner(tmp_path_factory):
    """The export of `--preset align`, after a few steps on two textures."""
    path = tmp_path_factory.mktemp("aligner")
    np.savez(path / "data.npz", images=[texture(128, 128, seed) for seed in (100, 101)])
    train(
        tiny("aetv2", path, "align", data=str(path / "data.npz"), image_size=(128, 128), steps=60)
    )
    return path / "export"


@pytest.fixture(scope="session")
def features(tmp_path_factory, export, shapes):
    path = tmp_path_factory.mktemp("features") / "shapes.npz"
    embed(export, shapes, path)
    return path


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
