import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import read_csv, refusal, relative_error, result
from tf_equivariant import UserError, embed, load
from tf_equivariant.core.tasks import launched_task
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.features.cache import Journal, open_cache
from tf_equivariant.features.files import read_features


@pytest.fixture(scope="module")
def model(export):
    return load(export)


def embed_two_batches(model, shapes, out, monkeypatch):
    encode, sizes = model.encode_prepared, []

    def encode_or_stop(images):
        if len(sizes) == 2:
            raise KeyboardInterrupt
        sizes.append(len(images))
        return encode(images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ImageFormat, "batch_size", 8)
        patch.setattr(model, "encode_prepared", encode_or_stop)
        embed(model, shapes, out)
    assert sizes == [8, 8] and not Path(out).exists()


@pytest.mark.parametrize("out", ["f.npz", "f.csv"])
def test_a_stopped_embedding_resumes_and_cleans_up(out, model, shapes, features, monkeypatch):
    embed_two_batches(model, shapes, out, monkeypatch)
    assert embed(model, shapes, out)["encoded"] == 60 - 16
    assert relative_error(read_features(out).values, read_features(features).values) < 1e-5
    assert not list(Path().glob(".*unfinished"))


def test_a_refused_embedding_leaves_nothing(model):
    with pytest.raises(UserError), open_cache(model, Path("f.npz")):
        raise UserError("no image can be read")
    assert not list(Path().iterdir())


def test_two_embeddings_cannot_share_an_output(model, shapes):
    with open_cache(model, Path("f.npz")):
        with pytest.raises(UserError, match="another `embed` is writing"):
            embed(model, shapes, "f.npz")
        assert Path(".f.npz.unfinished/journal").exists()


def test_a_journal_keeps_its_whole_records_wherever_it_is_cut_or_spoilt():
    file, values = io.BytesIO(), np.float32(np.random.default_rng(0).normal(size=(5, 3)))
    digests, journal = np.arange(5, dtype=np.uint64) + 2**63, Journal(file, "model")
    journal.append(digests[:2], values[:2])
    first = file.tell()
    journal.append(digests[2:], values[2:])
    whole = file.getvalue()
    for end in range(len(whole)):
        flipped = whole[:end] + bytes([whole[end] ^ 1]) + whole[end + 1 :]
        for damaged in whole[:end], flipped:
            journal = Journal(file := io.BytesIO(damaged), "model")
            kept = 2 * (end >= first)
            assert len(journal) == kept
            journal.append(digests[kept:], values[kept:])
            again = Journal(file, "model")
            np.testing.assert_array_equal([again[each] for each in digests.tolist()], values)
    assert len(Journal(io.BytesIO(whole + bytes(99)), "model")) == 5
    assert len(Journal(io.BytesIO(whole), "another model")) == 0


def tf_config(kind, index):
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2", "localhost:3"]}
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, (0, 1)),
        ({"TF_CONFIG": "{}"}, (0, 1)),
        ({"TF_CONFIG": tf_config("chief", 0)}, (0, 3)),
        ({"TF_CONFIG": tf_config("worker", 1)}, (2, 3)),
        ({"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8"}, (5, 8)),
        # A batch script runs once, and an array's tasks may each have other images.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"SLURM_ARRAY_TASK_ID": "2", "SLURM_ARRAY_TASK_COUNT": "8"}, (0, 1)),
    ],
)
def test_a_task_knows_its_place(variables, wanted, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    assert launched_task() == wanted


@pytest.mark.slow
def test_the_same_command_in_each_task_embeds_the_set(model, export, shapes, features, monkeypatch):
    command = "embed", export, "--data", shapes, "--out"
    for task in ("chief", 0), ("worker", 0), ("worker", 1):
        monkeypatch.setenv("TF_CONFIG", tf_config(*task))
        assert result(*command, "f.npz")["images"] == 20
    parts = sorted(map(str, Path().glob("*.npz")))
    assert parts == ["f.1-of-3.npz", "f.2-of-3.npz", "f.3-of-3.npz"]
    assert relative_error(read_features(parts).values, read_features(features).values) < 1e-5

    result(*command, "all.csv", "--shard", "1/1")
    assert len(read_csv("all.csv")) == embed(model, shapes)["images"] == 60
    monkeypatch.setenv("TF_CONFIG", tf_config("worker", 2))
    assert "with the task in the cluster" in refusal(*command, "f.npz")
