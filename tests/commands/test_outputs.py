"""No command replaces an input or a file of the user's, or adds to the images that it reads."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import blobs, files, picture, refusal, result, save
from tf_equivariant import UserError, embed
from tf_equivariant.core.paths import Guard
from tf_equivariant.data.io.writing import write_picture

AE = ["ae", "--hidden-sizes", 8, "--steps", 1]


@pytest.fixture
def model(trained):
    return trained("ae") / "export"


def test_inputs_and_images_are_never_written(model, shapes, trained):
    shutil.copytree(shapes, "photos")
    embed(model, "photos", "clusters.npz")
    save("q.png", picture())
    Path("labels.csv").write_text("bar00.png,a\ndisc00.png,b\n")
    before, search = files("."), ["search", "clusters.npz", model, "q.png", "--sheet"]
    for words in (
        [*search, "photos/bar/bar00.png"],
        [*search, "photos/new.png"],
        [*search, "./q.png"],
        ["duplicates", "clusters.npz", "--sheet", "photos/bar/bar00.png"],
        ["cluster", "clusters.npz", "--out", "."],
        ["embed", model, "--data", "photos", "--out", "f.npz", "--projector", "photos"],
        ["embed", model, "--data", "photos", "--labels", "labels.csv", "--out", "labels.csv"],
        ["classify", "clusters.npz", "--labels", "labels.csv", "--out", "labels.csv"],
        ["equivariance", trained("aeae") / "export", "--data", "photos", "--out", "photos/x"],
        ["inspect", "photos", "--out", "photos/x.png"],
    ):
        line = refusal(*words)
        assert "one of the inputs" in line or "among the images" in line, words
    assert files(".") == before
    assert result("embed", model, "--data", "photos", "--out", "photos/f.npz")["images"] == 60


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("out/summary.json", ["trainers.ae", *AE[1:], "--run-dir", "out"]),
        ("out/best.json", ["trainers.tune", *AE, "--out", "out"]),
        ("out/report.html", ["cluster", "f.npz", "--out", "out"]),
        ("out/clusters.csv", ["cluster", "f.npz", "--out", "out"]),
        ("out/clusters.npz", ["cluster", "f.npz", "--out", "out"]),
        ("out/models.config", ["serving-config", "MODEL", "--out", "out"]),
        ("out/curves.png", ["equivariance", "MODEL", "--data", "digits", "--out", "out"]),
        (
            "out/sprite.png",
            ["embed", "MODEL", "--data", "digits", "--out", "g.npz", "--projector", "out"],
        ),
        ("inspect.png", ["inspect", "digits"]),
    ],
)
def test_a_users_own_file_is_kept(name, words, model):
    np.savez("f.npz", features=blobs()[0])
    Path("out").mkdir()
    Path(name).write_text('{"mine": 1}')
    line = refusal(*(model if word == "MODEL" else word for word in words))
    assert f"{name} does not look like" in line and Path(name).read_text() == '{"mine": 1}'


def test_earlier_outputs_and_a_named_file_are_replaced(model, shapes):
    np.savez("f.npz", features=blobs()[0])
    Path("mine.csv").write_text("mine")
    for _ in range(2):
        result("cluster", "f.npz", "--out", "out", "--clusters", 3)
        result("serving-config", model, "--out", "out")
        result("embed", model, "--data", shapes, "--out", "mine.csv", "--projector", "out")
        result("inspect", shapes, "--method", "ae", "--image-size", 8)
    assert Path("mine.csv").read_text().startswith("id,")


def test_a_second_suggestion_keeps_what_was_typed_into_the_first():
    np.savez("f.npz", features=blobs(30)[0])
    words = ["suggest", "f.npz", "--count", 3, "--out", "s.csv"]
    for _ in range(2):
        result(*words)
    typed = Path("s.csv").read_text().rstrip() + "cat\n"
    Path("s.csv").write_text(typed)
    assert "may hold labels" in refusal(*words) and Path("s.csv").read_text() == typed


def test_no_verb_replaces_a_label_file(model, shapes):
    np.savez("f.npz", features=blobs(30)[0], labels=np.arange(30) % 3 - 1)
    np.save("stack.npy", np.stack([picture()] * 2))
    result("cluster", "f.npz", "--out", "out", "--clusters", 2)
    Path("labels.csv").write_text("file;species\nbar00.png;bar\n")
    for words in (
        *([verb, "f.npz", "--out"] for verb in ("duplicates", "classify", "audit")),
        *([verb, model, "--data", shapes, "--out"] for verb in ("embed", "predict")),
        ["assign", "out", "f.npz", "--out"],
        ["register", "stack.npy", "--table"],
    ):
        assert "may hold labels" in refusal(*words, "labels.csv"), words


def test_links_hide_nothing():
    save("elsewhere/a.png", picture())
    save("single.png", picture())
    Path("photos").mkdir()
    Path("photos/linked").symlink_to("../elsewhere")
    Path("photos/one.png").symlink_to("../single.png")
    Path("photos/loop").symlink_to("loop")
    os.link("single.png", "twin.png")
    for path in "elsewhere/new.png", "single.png", "photos/linked/new.png", "photos/one.png":
        with pytest.raises(UserError, match="among the images"):
            Guard("photos").named(Path(path))
    with pytest.raises(UserError, match="one of the inputs"):
        Guard("single.png").named(Path("twin.png"))


def test_a_written_picture_is_recognised_by_its_header():
    write_picture(Guard().chosen(Path("out/marked.png")), picture())
    Guard().chosen(Path("out/marked.png"))
    assert list(files("out")) == [Path("out/marked.png")]
    save("bare.png", picture())
    with pytest.raises(UserError, match="not replaced"):
        Guard().chosen(Path("bare.png"))
