import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.data import Dataset

from tests.helpers import pictures, read_csv, refusal, save
from tf_equivariant import UserError, cluster, duplicates, embed, evaluate, explore, load, train
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data import layout, tf_data
from tf_equivariant.data.in_memory import training_settings
from tf_equivariant.data.loading import data_settings, load_dataset

IMAGES, LABELS = pictures(7, 12, 12), np.arange(7) % 3
PAIRS = Dataset.from_tensor_slices((IMAGES, LABELS))


def read(data, **settings):
    dataset = load_dataset(data_settings(data, **settings))
    return dataset.read(slice(None)), dataset.catalog


@pytest.mark.parametrize(
    "form",
    [
        lambda pairs: pairs,
        lambda pairs: pairs.batch(3),
        lambda pairs: pairs.ragged_batch(3),
        lambda pairs: pairs.map(lambda x, y: {"image": x, "label": y, "id": "a"}).batch(2),
        lambda pairs: pairs.map(lambda x, y: (x, tf.one_hot(y, 3), 1.0)),
        lambda pairs: pairs.map(lambda x, y: (tf.cast(x, tf.float32) / 255, y)),
        lambda pairs: pairs.repeat().filter(lambda x, y: True).take(7),
        lambda pairs: Dataset.zip(pairs.filter(lambda x, y: True), Dataset.range(1).repeat()).map(
            lambda pair, _: pair
        ),
    ],
)
def test_a_dataset_in_any_form_reads_as_its_arrays_do(form):
    images, catalog = read(form(PAIRS))
    assert np.array_equal(images, IMAGES)
    assert catalog.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("channels", [(), (1,), (5,)])
@pytest.mark.parametrize("batches", [None, (3, False), (7, True)])
@pytest.mark.parametrize("labelled", [False, True])
def test_batches_of_grey_images_are_told_from_images_of_many_channels(channels, batches, labelled):
    images = pictures(7, 12, 12, 5)[..., : max(channels, default=1)].reshape(7, 12, 12, *channels)
    dataset = Dataset.from_tensor_slices((images, LABELS) if labelled else images)
    found, catalog = read(dataset.batch(*batches) if batches else dataset)
    assert np.array_equal(found.reshape(images.shape), images)
    assert (catalog.labels is not None) == labelled


def test_images_of_several_sizes_keep_their_order_and_labels():
    images = [pictures(1, 8 + n, 20 - n)[0] // 12 + 20 * n for n in range(12)]
    spec = tf.TensorSpec([None, None, 3], tf.uint8), tf.TensorSpec([], tf.string)
    dataset = Dataset.from_generator(
        lambda: zip(images, "ab" * 6, strict=True), output_signature=spec
    )
    for data in dataset, dataset.ragged_batch(5):
        found, catalog = read(data, image_size=8)
        assert (found.mean((1, 2, 3)) // 20).tolist() == list(range(12))
        assert "".join(catalog.columns()["label"]) == "ab" * 6


@pytest.mark.parametrize(
    ("scale", "settings", "is_picture"),
    [(1, {}, True), (1 / 255, {}, True), (9, {}, False), (1, {"intensity_range": (0, 99)}, False)],
)
def test_resized_pictures_train_an_8_bit_colour_model(scale, settings, is_picture):
    dataset = PAIRS.map(lambda x, y: (scale * tf.image.resize(x // 2, (9, 9)), y))
    found = load_dataset(DataSettings(**training_settings(dataset, None, **settings)))
    assert (found.format.intensity is None and found.format.is_rgb) == is_picture
    assert found.catalog.labels.tolist() == LABELS.tolist()


def test_keras_folder_loader_keeps_its_class_names(shapes):
    options = {"image_size": (8, 8), "shuffle": False, "verbose": False}
    dataset = keras.utils.image_dataset_from_directory(shapes, label_mode="categorical", **options)
    assert read(dataset)[1].columns()["label"] == ["bar"] * 20 + ["disc"] * 20 + ["wedge"] * 20


@pytest.mark.parametrize(
    "endless",
    [
        lambda pairs: pairs.repeat(),
        lambda pairs: pairs.repeat().filter(lambda x, y: True).batch(2).prefetch(1),
        lambda pairs: pairs.batch(2).repeat().unbatch(),
        lambda pairs: Dataset.range(2).repeat().interleave(lambda _: pairs),
    ],
)
def test_an_endless_dataset_is_refused_unread(endless, monkeypatch):
    monkeypatch.setattr(tf_data, "examples", None)
    with pytest.raises(UserError, match="never ends; leave out its repeat"):
        read(endless(PAIRS))


def test_an_endless_generator_stops_before_memory_does(monkeypatch):
    monkeypatch.setattr(tf_data, "free_memory", lambda: 100_000)
    forever = Dataset.from_generator(
        lambda: (IMAGES[0] for _ in iter(int, 1)), output_signature=PAIRS.element_spec[0]
    )
    with pytest.raises(UserError, match="or never ends"):
        read(forever)


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (lambda: PAIRS.take(0), "has no images"),
        (lambda: Dataset.range(3), r"must be \[H, W, C\]"),
        (lambda: PAIRS.map(lambda x, y: {"pixels": x}), 'no "image", only pixels'),
        (lambda: PAIRS.map(lambda x, y: tf.io.encode_png(x)), "decode_image"),
        (lambda: Dataset.from_tensors(np.zeros((8, 9, 10), np.uint8)), "one image or a batch"),
    ],
)
def test_other_datasets_are_refused_with_the_cause(dataset, cause):
    with pytest.raises(UserError, match=cause):
        read(dataset())


def test_a_list_of_paths_keeps_its_order_and_its_folders_classes():
    names = ["test/b/2.png", "train/a/9.png", "train/b/1 é.png"]
    paths = [save(f"set/{name}", image) for name, image in zip(names, IMAGES, strict=False)][::-1]
    save("set/train/a/other.png", IMAGES[4])
    texts = list(map(str, paths))
    for data in paths, np.array(texts), Dataset.from_tensor_slices(texts).batch(2):
        images, catalog = read(data)
        assert np.array_equal(images, IMAGES[2::-1])
        assert (catalog.ids.tolist(), catalog.columns()["label"]) == (names[::-1], [*"bab"])
    assert read(paths, labels=["x", "", "y"])[1].columns()["label"] == ["x", "", "y"]
    for wrong, cause in [
        ([*paths, "set/absent.png"], "absent.png is not a file"),
        ([*paths, paths[0].absolute()], "2 times"),
        ([*paths, IMAGES[0]], "only paths, or only images"),
    ]:
        with pytest.raises(UserError, match=cause):
            read(wrong)


@pytest.mark.parametrize(
    ("files", "cause"), [(["../a.png"], "from within"), (["a", "./a"], "once"), ("a", "must list")]
)
def test_a_faulty_list_of_files_is_refused(files, cause):
    save("set/a.png", IMAGES[0])
    Path("list.json").write_text(json.dumps({"files": files}))
    assert cause in refusal("inspect", "set", "--files", "list.json")


@pytest.mark.slow
def test_the_verbs_find_listed_images_without_walking_their_folder(export, shapes, monkeypatch):
    paths, model = sorted(shapes.glob("*/*[0-4].png"), reverse=True), load(export)
    monkeypatch.setattr(layout, "walk", None)
    embed(model, paths, "features.npz")
    np.testing.assert_allclose(np.load("features.npz")["features"], model.encode(paths), atol=1e-3)
    cluster("features.npz", "clusters", 3)
    assert len(read_csv("clusters/clusters.csv")) == 30
    assert not duplicates("features.npz")["missing"]


@pytest.mark.slow
def test_a_model_trains_on_a_dataset_and_encodes_one():
    dataset = PAIRS.batch(3)
    model = train(dataset, "ae", steps=2, hidden_sizes=[8], run_dir="run", export_dir="export")
    wanted = model.encode(IMAGES)
    floats = dataset.map(lambda x, y: tf.cast(x, tf.float32))
    for found in model.encode(dataset), model.encode(floats), embed(model, dataset)["features"]:
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    with pytest.raises(UserError, match="never ends"):
        model.encode(dataset.repeat())


@pytest.mark.slow
def test_explore_is_a_function_that_takes_a_list_and_resumes(shapes):
    paths = sorted(shapes.glob("*/*[0-4].png"))
    options = {"minutes": 0.001, "clusters": 3, "method": "aeae", "pretrained": None}
    found = explore(paths, "out", image_size=8, **options)
    assert (found["images"], found["recipe"], sum(found["sizes"])) == (30, "aeae", 30)
    assert explore(paths, "out", image_size=8, **options)["export"] == found["export"]
    with pytest.raises(UserError, match="unknown setting 'steps'"):
        explore(paths, "out", steps=3)

    Path("labels.csv").write_text("id,label\n" + "".join(f"{p.name},{p.stem[-1]}\n" for p in paths))
    scores = evaluate("kmeans", "out/features.npz", labels="labels.csv")
    assert scores["clusters"] == 5
