"""What commands say, in words that fit the command and the count."""

import numpy as np
import pytest

import tf_equivariant
from tests.helpers import blobs, cli, refusal
from tf_equivariant.commands import train
from tf_equivariant.core.errors import counted


def run_out_of_memory(*_, **__):
    raise MemoryError


def test_advice_on_memory_names_only_the_commands_own_flags(monkeypatch):
    monkeypatch.setattr(tf_equivariant, "classify", run_out_of_memory)
    monkeypatch.setattr(train, "_train", run_out_of_memory)
    line = refusal("classify", "f.npz", "--out", "p.csv")
    assert "out of memory" in line and "--" not in line
    assert "--batch-size or --image-size" in refusal("trainers.ae")


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 copies"), (1, "1 copy"), (1_200, "1,200 copies")]
)
def test_a_noun_agrees_with_its_count(count, text):
    assert counted(count, "copy", "copies") == text


def test_sizes_are_listed_by_cluster():
    values = blobs(30)[0]
    np.savez("f.npz", features=values)
    np.savez("one.npz", features=values[:1] * 100)
    printed = cli("cluster", "f.npz", "--out", "out", "--clusters", 3)[1]
    assert "30 images in 3 clusters" in printed and "  Cluster 2: 10 images\n" in printed
    printed = cli("assign", "out", "one.npz", "--out", "a.csv")[1]
    assert printed.startswith("1 image in 1 cluster; 1 outlier\n")
