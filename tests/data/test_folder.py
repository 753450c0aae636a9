import os
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import picture, save
from tf_equivariant import UserError, load_image
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data import cache, folder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import load_dataset


def write(*names):
    for seed, name in enumerate(names):
        save(Path("photos", name), picture(12, 12, seed), "PNG")


def load(**settings):
    return load_dataset(DataSettings("photos", "all", **settings))


@pytest.fixture
def decoded(monkeypatch):
    names, whole = [], folder.ImageFolder._of_files

    def spy(self, files, image):
        names.extend(files)
        return whole(self, files, image)

    monkeypatch.setattr(folder.ImageFolder, "_of_files", spy)
    return names


@pytest.mark.parametrize(
    ("names", "labels", "splits"),
    [
        (["a.png", "b"], None, None),
        (["all/a.png", "all/b.png"], None, None),
        (["cat/2020/a.png", "dog/b.png", "loose.png"], ["cat", "dog", ""], None),
        (["car/a.png", "train/b.png"], ["car", "train"], None),
        (["Train/cat/a.png", "val/dog/b.png"], ["cat", "dog"], ["train", "validation"]),
        (["test/a.png", "train/b.png"], None, ["test", "train"]),
        (
            ["train/x/images/a.png", "train/y/images/b.png", "val/images/c.png"],
            ["x", "y", ""],
            ["train", "train", "validation"],
        ),
        (["train/images/a.png", "train/text/b.png"], ["images", "text"], ["train", "train"]),
        (["a.png", "train/x/b.png", "train/y/c.png"], ["", "x", "y"], ["other", "train", "train"]),
        (
            ["new/a.png", "train/x/b.png", "train/y/c.png"],
            ["", "x", "y"],
            ["new", "train", "train"],
        ),
    ],
)
def test_layouts(names, labels, splits):
    write(*names)
    columns = {name: list(column) for name, column in load().catalog.columns().items()}
    assert (columns["id"], columns.get("label"), columns.get("split")) == (names, labels, splits)


def test_hidden_entries_and_side_files_are_neither_images_nor_classes():
    write("a/x.png", "b/y.png", "a/._x.png", ".ipynb_checkpoints/x.png", "__MACOSX/a/x.png")
    for name in "notes.txt", "Thumbs.db", ".DS_Store", "a/data.csv":
        Path("photos", name).write_text("text")
    os.mkfifo("photos/pipe")
    dataset = load()
    assert list(dataset.catalog.ids) == ["a/x.png", "b/y.png"]
    assert dataset.catalog.class_names == ("a", "b") and not dataset.survey.unusable


def test_links_are_followed_but_not_in_circles():
    write("a/x.png")
    save("elsewhere/y.png", picture())
    Path("photos/b").symlink_to("../elsewhere")
    Path("photos/a/loop").symlink_to("..")
    Path("photos/self.png").symlink_to("self.png")
    Path("photos/self").symlink_to("self")
    Path("photos/gone.png").symlink_to("nowhere.png")
    dataset = load()
    assert list(dataset.catalog.ids) == ["a/x.png", "b/y.png"]
    assert list(dataset.survey.unusable) == ["gone.png", "self.png"]


def test_broken_files_are_named_and_rows_stay_aligned(caplog):
    write("a/1.png", "a/2.png", "b/3.png", "b/4.png")
    Path("photos/a/2.png").write_bytes(b"")
    dataset = load()
    assert dataset.catalog.columns()["label"] == ["a", "b", "b"]
    for name, pixels in zip(dataset.catalog.ids, dataset.read(slice(None)), strict=True):
        np.testing.assert_array_equal(pixels, load_image(Path("photos", name)))
    assert "a/2.png: the file is empty" in caplog.text and "1 of 4" in caplog.text
    with pytest.raises(UserError, match=r"a/2\.png"):
        load(strict=True)


def test_a_closed_folder_is_named_and_skipped(monkeypatch):
    write("a.png", "closed/b.png")
    scandir = os.scandir

    def guarded(path):
        if Path(path).name == "closed":
            raise PermissionError
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        dataset = load()
    assert (list(dataset.catalog.ids), list(dataset.survey.unusable)) == (["a.png"], ["closed"])


def test_default_format():
    save("photos/a.jpg", np.dstack([picture(300, 200)[..., 0]] * 3))
    assert load().format.shape == (64, 64, 1)
    save("photos/b.jpg", picture(100, 200))
    assert load().format.shape == (64, 64, 3)


def test_twelve_bits_in_a_sixteen_bit_file(caplog):
    save("photos/a.png", np.linspace(0, 4_095, 64).astype(np.uint16).reshape(8, 8))
    assert load(intensity_range=(0, 4_095)).read([0]).max() == 255 and not caplog.text
    assert load().read([0]).max() == 255 and not caplog.text
    for _ in "decoded", "from the cache":
        caplog.clear()
        load_dataset(DataSettings("photos"), ImageFormat(8, 8, 1))
        assert "--intensity-range" in caplog.text


def test_images_are_decoded_once_and_again_when_they_change(decoded):
    write("a.png", "b.png", "c.png")
    first = load()
    before = first.read(slice(None))
    decoded.clear()
    assert load().fingerprint() == first.fingerprint() and not decoded

    # Its time put back, as `cp -p` and `rsync -t` do.
    stat = Path("photos/b.png").stat()
    changed = save("photos/b.png", picture(12, 12, 9))
    os.utime(changed, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    Path("photos/a.png").unlink()
    np.testing.assert_array_equal(load().read(slice(None)), [picture(12, 12, 9), before[2]])
    assert decoded == ["b.png"]
    np.testing.assert_array_equal(first.read(slice(None)), before)


def test_an_interrupted_decoding_keeps_what_it_had(decoded, monkeypatch):
    write(*(f"{n}.png" for n in range(6)))
    monkeypatch.setattr(cache, "_COMMIT_BYTES", 0)

    def four_then_die(label, records, total):
        for _ in range(4):
            yield next(records)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache.progress, "bar", four_then_die)
        load()
    decoded.clear()
    np.testing.assert_array_equal(load().read(slice(None)), [picture(12, 12, n) for n in range(6)])
    assert sorted(decoded) == ["4.png", "5.png"]


def test_changed_bytes_in_the_cache_are_noticed_and_mended(monkeypatch, caplog):
    monkeypatch.setenv("TF_EQUIVARIANT_CACHE", "cache")
    write("a.png", "b.png")
    wanted = load().read(slice(None))
    (path,) = Path("cache").iterdir()
    path.write_bytes(path.read_bytes().replace(wanted[1].tobytes()[:30], bytes(30)))
    for _ in range(2):
        np.testing.assert_array_equal(load().read(slice(None)), wanted)
    assert caplog.text.count("b.png was damaged in the cache") == 1
