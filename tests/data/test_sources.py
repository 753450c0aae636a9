import gzip
import json
import os
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tests.helpers import pictures, save, shared
from tf_equivariant import UserError
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.arrays import Digits, IdxFolder, NpzFile
from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.loading import SOURCES, load_dataset, source_kind
from tf_equivariant.data.tfds import Tfds
from tf_equivariant.data.usps import Usps

IMAGES, LABELS = pictures(6, 16, 16, 1), np.array([0, 1, 2, 0, 1, 2])
PARTS = {"train": slice(4), "test": slice(4, 6)}


def load(data, split="all", **settings):
    return load_dataset(DataSettings(str(data), split, **settings))


def as_npz(**arrays):
    split = {
        f"{k}_{name}": v[rows]
        for name, rows in PARTS.items()
        for k, v in [("x", IMAGES), ("y", LABELS)]
    }
    np.savez("set.npz", **arrays or split)
    return {"data": "set.npz"}


def as_idx():
    Path("idx").mkdir()
    for prefix, rows in zip(["train", "t10k"], PARTS.values(), strict=True):
        for kind, array in ("images-idx3", IMAGES[rows, ..., 0]), ("labels-idx1", LABELS[rows]):
            head = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            content = gzip.compress(head + np.uint8(array).tobytes())
            Path(f"idx/{prefix}-{kind}-ubyte.gz").write_bytes(content)
    return {"data": "idx"}


def as_folder():
    for split, rows in PARTS.items():
        for row in range(6)[rows]:
            save(f"folder/{split}/{LABELS[row]}/{row}.png", IMAGES[row, ..., 0])
    return {"data": "folder"}


def as_tfds():
    Path("tfds/downloads/manual").mkdir(parents=True)
    table = np.column_stack([LABELS, IMAGES.reshape(6, -1) / 127.5 - 1])
    for split, rows in PARTS.items():
        np.savetxt(f"tfds/downloads/manual/zip.{split}.gz", table[rows])
    return {"data": "usps", "data_dir": "tfds"}


WRITERS = {NpzFile: as_npz, IdxFolder: as_idx, ImageFolder: as_folder, Tfds: as_tfds}


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind is not Digits])
def test_contract(kind):
    place = WRITERS[kind]()
    assert source_kind(place["data"]) is kind
    for split, rows in {**PARTS, "all": slice(None)}.items():
        dataset = load(**place, split=split)
        found = zip(map(bytes, dataset.read(slice(None))), dataset.catalog.labels, strict=True)
        assert dict(found) == dict(zip(map(bytes, IMAGES[rows]), LABELS[rows], strict=True))
    assert sorted(dataset.catalog.splits) == ["test"] * 2 + ["train"] * 4
    assert len(set(dataset.catalog.ids)) == 6 and dataset.format.shape == (16, 16, 1)
    assert load(**place, image_size=(8, 12), channels=3).read([0]).shape == (1, 8, 12, 3)
    with pytest.raises(UserError, match="no 'validation' split"):
        load(**place, split="validation")


def test_digits():
    dataset = load("digits")
    assert dataset.read(slice(None)).shape == (1_797, 8, 8, 1)
    assert dataset.read(slice(None)).max() == 255
    assert set(dataset.catalog.splits) == {"train", "test"}


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES / 255, "y_train": LABELS},
        {"x_train": np.float32(IMAGES), "y_train": np.float32(LABELS)},
        {"x_train": np.int64(IMAGES[..., 0]), "y_train": LABELS[:, None]},
        {"X_train": IMAGES.transpose(0, 3, 1, 2), "Y_train": np.eye(3)[LABELS]},
        {"images": IMAGES * np.uint16(257), "labels": np.array(["a", "b", "c"])[LABELS]},
        {"x": IMAGES, "y": np.array([b"a", b"b", b"c"])[LABELS]},
    ],
    ids=["unit floats", "level floats", "no channel", "channels first", "16 bits", "bytes"],
)
def test_npz_as_people_save_it(arrays):
    dataset = load(**as_npz(**arrays), split="train")
    np.testing.assert_array_equal(dataset.read(slice(None)), IMAGES)
    np.testing.assert_array_equal(dataset.catalog.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": IMAGES.reshape(6, -1)}, r"shape \[6, 256\]"),
        ({"x_train": IMAGES[:0]}, "no images"),
        ({"x_train": IMAGES, "y_train": LABELS[:5]}, "one label each"),
        ({"x_train": IMAGES, "y_train": LABELS.astype(object)}, "pickled"),
        ({"x_train": IMAGES, "x_test": IMAGES[:, :8]}, "one shape"),
        ({"a": IMAGES, "b": LABELS}, "keys are a, b"),
    ],
)
def test_an_ambiguous_npz_names_the_cause(arrays, cause):
    with pytest.raises(UserError, match=cause):
        load(**as_npz(**arrays))


@pytest.mark.parametrize("images", [IMAGES / 127.5 - 1, IMAGES / 16])
def test_an_npz_in_other_units_is_fitted_but_an_8_bit_model_asks_for_its_range(images):
    place = as_npz(images=images)
    assert np.corrcoef(load(**place).read(slice(None)).ravel(), IMAGES.ravel())[0, 1] > 0.999
    with pytest.raises(UserError, match="--intensity-range"):
        load_dataset(DataSettings(**place), ImageFormat(16, 16, 1))


@pytest.mark.parametrize("channels", [2, 5, 12, 16, 40])
def test_an_npz_of_many_channels_first_or_last(channels):
    images = np.random.default_rng(0).integers(0, 256, (4, 16, 16, channels), np.uint8)
    for saved in [images] if channels == 16 else [images, images.transpose(0, 3, 1, 2)]:
        np.testing.assert_array_equal(load(**as_npz(images=saved)).read(slice(None)), images)


def test_keys_that_are_not_read_are_named(caplog):
    assert load(**as_npz(images=IMAGES, targets=LABELS)).catalog.labels is None
    assert "not read: targets" in caplog.text


def test_damaged_files_are_named():
    for place, name in (as_npz(), "set.npz"), (as_idx(), "idx/train-images-idx3-ubyte.gz"):
        Path(name).write_bytes(Path(name).read_bytes()[:200])
        with pytest.raises(UserError, match=f"{Path(name).name} is damaged"):
            load(**place)


@pytest.mark.slow
def test_the_real_usps_files_give_the_known_digits():
    Path("tfds/downloads").mkdir(parents=True)
    Path("tfds/downloads/manual").symlink_to(shared("data/usps"))
    built, known = load("usps", data_dir="tfds"), load(shared("data/usps.npz"))
    assert len(built) == 9_298
    np.testing.assert_array_equal(built.catalog.ids, known.catalog.ids)
    np.testing.assert_array_equal(built.catalog.labels, known.catalog.labels)
    np.testing.assert_array_equal(built.read(slice(None)), known.read(slice(None)))


def test_a_prepared_tfds_set_with_no_builder_class_and_mixed_sizes():
    examples = [(n, {"photo": pictures(1, 20 + n, 30)[0], "kind": n % 2}) for n in range(4)]
    features = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=["a", "b"])}
    tfds.dataset_builders.store_as_tfds_dataset(
        "own_photos",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {"train": examples},
        data_dir="tfds",
    )
    dataset = load("own_photos", data_dir="tfds", image_size=8)
    assert dataset.read(slice(None)).shape == (4, 8, 8, 3)
    assert sorted(dataset.catalog.columns()["label"]) == ["a", "a", "b", "b"]


def store(name, images, columns=("label",), **options):
    """Prepares a TFDS set. Column k of image n has the label (n + k) % 3."""
    features = {"image": tfds.features.Image(shape=images.shape[1:])}
    features |= {column: tfds.features.ClassLabel(num_classes=3) for column in columns}
    examples = [
        (n, {"image": image} | {column: (n + k) % 3 for k, column in enumerate(columns)})
        for n, image in enumerate(images)
    ]
    kinds, parts = tfds.features.FeaturesDict(features), {"train": examples}
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name, "1.0.0", kinds, parts, data_dir="tfds", disable_shuffling=True, **options
    )
    return Path(builder.data_dir)


def test_tfds_stored_as_array_record():
    store("own", IMAGES, file_format="array_record")
    dataset = load("own", data_dir="tfds")
    np.testing.assert_array_equal(dataset.read(slice(None)), IMAGES)
    np.testing.assert_array_equal(dataset.catalog.labels, LABELS)


def test_of_several_tfds_labels_the_supervised_one_or_else_the_first_by_name_is_read(caplog):
    path = store("own", IMAGES, ["shape", "colour", "size"]) / "dataset_info.json"
    np.testing.assert_array_equal(load("own", data_dir="tfds").catalog.labels, (LABELS + 1) % 3)
    assert "'colour' is read" in caplog.text
    stat, keys = path.stat(), {"supervisedKeys": {"input": "image", "output": "size"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(load("own", data_dir="tfds").catalog.labels, (LABELS + 2) % 3)


def test_masks_of_zero_and_one_take_a_range(caplog):
    store("own", masks := np.uint8(IMAGES > 128))
    for place in {"data": "own", "data_dir": "tfds"}, as_npz(images=masks):
        assert (load(**place, intensity_range=(0, 1)).read(slice(None)) == 255 * masks).all()
        assert not caplog.text.count("nearly black")
        load(**place)
        assert "nearly black" in caplog.text
        caplog.clear()


def test_a_bucket_stays_a_bucket_and_a_missing_package_is_named(monkeypatch):
    def builder(name, data_dir):
        raise ImportError(f"no module for {data_dir}")

    monkeypatch.setattr(tfds, "builder", builder)
    with pytest.raises(UserError, match="no module for gs://bucket/sets"):
        load("usps", data_dir="gs://bucket/sets")


def test_an_unreachable_tfds_set_is_refused_before_any_download(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Usps, "download_and_prepare", lambda _: pytest.fail("it began to download"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(Usps, "HOME", f"http://127.0.0.1:{deaf.getsockname()[1]}/")
        with pytest.raises(UserError, match="cannot be reached"):
            load("usps", data_dir="tfds")
