"""Channels, depth, stacks and fitting, from files to a data set."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile

from tests.helpers import pictures, save, shared
from tf_equivariant import UserError
from tf_equivariant.core.pictures import composite
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.images import conform, read_intensities
from tf_equivariant.data.loading import load_dataset, select
from tf_equivariant.data.resizing import fitting_matrix
from tf_equivariant.geometry import warp

LEVELS = pictures(8, 20, 20, 5)
# 12 bits, with one channel fifty times dimmer than the rest.
VALUES = np.uint16(100 + LEVELS * np.array([15, 15, 15, 0.3, 15]))


def write(images, **options):
    Path("set").mkdir(exist_ok=True)
    for number, image in enumerate(images):
        tifffile.imwrite(f"set/{number}.tif", image, **{"photometric": "minisblack", **options})


def load(data="set", **settings):
    return load_dataset(DataSettings(str(data), "all", **settings))


def every(dataset):
    return dataset.read(slice(None))


def assert_proportional(found, wanted):
    for one, other in zip(found.T, wanted.T, strict=True):
        assert np.corrcoef(one.ravel(), other.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("options", [{"imagej": True}, {"metadata": None}], ids=["named", "pages"])
def test_each_channel_gets_its_own_range_over_the_whole_set(options, caplog):
    write(VALUES.transpose(0, 3, 1, 2), **options)
    dataset = load()
    assert ("--channels 5" in caplog.text) == ("metadata" in options)
    assert (dataset.format.shape, dataset.format.colour) == ((20, 20, 5), False)
    levels = every(dataset)
    assert_proportional(levels, VALUES)
    assert (levels.min((0, 1, 2)) == 0).all() and (levels.max((0, 1, 2)) == 255).all()
    assert len(np.unique(levels[..., 0])) == pytest.approx(len(np.unique(VALUES[..., 0])), rel=0.1)
    np.testing.assert_array_equal(every(load(pick_channels=(3, 0))).shape, (8, 20, 20, 2))
    assert_proportional(every(load(pick_channels=(3, 0))), VALUES[..., [3, 0]])


def test_more_than_8_bits_reach_the_model():
    write([np.arange(4_096, dtype=np.uint16).reshape(64, 64)])
    assert len(np.unique(every(load(intensity_range=(0, 4_095))))) == 4_096


def test_hot_pixels_do_not_set_the_range_but_a_small_source_does():
    sky = np.random.default_rng(0).normal(100, 1, (6, 200, 200)).astype(np.float32)
    sky[:, 50:53, 50:53], sky[:, 9, 9] = 600, 1e6
    write(sky)
    assert load().format.intensity.white == (600,)
    plain, curved = (
        every(load(intensity_curve=curve, image_size=200))[0] for curve in (None, "asinh")
    )
    assert plain[51, 51] == curved[51, 51] == 255 and plain[100:].std() < 1 < 5 < curved[100:].std()


def test_missing_pixels_become_the_background_and_stay_out_of_the_range():
    values = np.float32(VALUES[..., 0])
    clean = (write(values), load())[1]
    values[0, 5, 5], values[1, 5, 5], values[2, 5, 5] = np.nan, np.inf, -9_999
    for tags, flags in ([(42113, "s", 0, "-9999")], {}), ([], {"no_data": -9_999}):
        write(values, extratags=tags)
        dataset = load(**flags)
        assert dataset.format.no_data == -9_999
        np.testing.assert_allclose(
            every(dataset)[:3, 5, 5, 0], dataset.format.background[0], atol=0.01
        )
        np.testing.assert_allclose(every(dataset)[3:], every(clean)[3:], atol=1)


@pytest.mark.parametrize("channels", [3, 4])
def test_stains_that_a_program_tagged_as_colours_are_stains(channels):
    write(VALUES[..., :channels], photometric="rgb")
    assert (load().format.bands, load().format.colour) == (channels, False)
    write(LEVELS[..., :3] * np.uint16(257), photometric="rgb")
    assert load().format.is_rgb and len(load().format.intensity.white) == 1
    assert not load(colour=False).format.is_rgb


def test_16_and_8_bit_copies_of_a_picture_agree():
    write(LEVELS[:1, ..., 0] * np.uint16(257))
    save("set/1.png", LEVELS[0, ..., 0])
    np.testing.assert_allclose(*every(load()), atol=0.01)


def test_channels_that_do_not_fit_get_a_reason(caplog):
    write(VALUES, planarconfig="contig")
    np.save("set/other.npy", VALUES[0])
    save("set/grey.png", LEVELS[0, ..., 0])
    assert load().survey.unusable == {
        "grey.png": "it has 1 channel, and the model takes files of 5"
    }
    assert "other.npy" not in load().catalog.ids
    for flags, cause in [
        ({"channels": 3}, "--pick-channels"),
        ({"pick_channels": [5]}, "counts from 0"),
        ({"colour": True}, "three channels"),
    ]:
        with pytest.raises(UserError, match=cause):
            load(**flags)
    write(np.zeros((9, 8, 8, 65), np.uint8), planarconfig="contig")
    with pytest.raises(UserError, match="limit is 64"):
        load()
    assert load(pick_channels=[0, 64]).format.channels == 2


def test_stacks(caplog):
    stacks = VALUES[..., :4].transpose(0, 3, 1, 2)[:3]
    write(stacks, imagej=True, metadata={"axes": "TYX"})
    options = {"intensity_range": (0, 4_080)}
    assert len(load()) == 3 and "--frames each" in caplog.text
    caplog.clear()
    for frames, wanted in {
        "first": stacks[:, 0],
        "mean": stacks.mean(1),
        "max": stacks.max(1),
        "each": stacks.reshape(12, 20, 20),
    }.items():
        dataset = load(frames=frames, **options)
        np.testing.assert_allclose(every(dataset)[..., 0], wanted / 16, atol=0.01)
    assert not caplog.text and list(dataset.catalog.ids[3:5]) == ["0.tif#3", "1.tif#0"]
    np.testing.assert_allclose(
        read_intensities("set/1.tif#0", dataset.format), every(dataset)[4], atol=0.01
    )

    Path("labels.csv").write_text("file,label\n0.tif,a\n1.tif#2,b\n2#0,c")
    labels = load(frames="each", labels="labels.csv").catalog.columns()["label"]
    assert labels == [*"aaaa", "", "", "b", "", "c", "", "", ""]


def test_one_file_is_a_data_set_of_its_frames():
    for images in LEVELS[..., 0], LEVELS, LEVELS.transpose(0, 3, 1, 2):
        np.save("stack.npy", images)
        dataset = load("stack.npy")
        assert list(dataset.catalog.ids) == [f"stack.npy#{n}" for n in range(8)]
        np.testing.assert_array_equal(every(dataset), LEVELS[..., : dataset.format.channels])


def test_padding_keeps_the_shape_and_the_size_on_the_images_background():
    for number, side in enumerate([10, 20] * 10):
        image = np.full((side + 4, 2 * side + 8, 3), (250, 240, 200), np.uint8)
        image[2:-2, 4:-4] = 0
        save(f"set/{number:02d}.png", image)

    def extents(**flags):
        images = every(load(image_size=48, **flags))[:2]
        assert (images[:, 0, 0] == (250, 240, 200)).all()
        return [((x[..., 0] < 125).any(1).sum(), (x[..., 0] < 125).any(0).sum()) for x in images]

    assert extents(fit="pad") == [(18, 34), (20, 40)]
    assert extents(keep_size=True) == [(10, 20), (20, 40)]


def test_zoom_keeps_the_middle():
    write(images := pictures(2, 30, 60, 1)[..., 0])
    np.testing.assert_array_equal(every(load(zoom=3))[..., 0], images[:, 10:20, 20:40])


@pytest.mark.parametrize(
    "options", [{}, {"centre_crop": True}, {"pad": True, "zoom": 1.5}, {"pad": True, "scale": 0.3}]
)
def test_the_fitting_matrix_is_what_fitting_does(options):
    images, image = pictures(2, 45, 70, 1), ImageFormat(24, 30, 1, **options)
    fitted = conform(images, image).astype(float)
    moved = warp(images, fitting_matrix(tf.constant([45, 70]), image), (24, 30)).numpy()
    assert np.abs(moved - fitted)[fitted > 0].mean() < 1


def test_another_runs_range_is_kept_for_like_data_and_a_presets_channels_give_way():
    write(VALUES, planarconfig="contig")
    first = load(fit="pad").format
    write(VALUES // 2, planarconfig="contig")
    assert select(DataSettings("set"), precedent=first).format == first
    assert select(DataSettings("set"), precedent=ImageFormat(8, 8, 3)).format.shape == (8, 8, 5)
    assert select(DataSettings("set", channels=3), usual_channels=3).format.channels == 5


def test_nearly_blank_images_get_advice(caplog):
    icons = np.dstack([np.full((20, 20, 3), 255, np.uint8), LEVELS[0, ..., 0]])
    save("set/icon.png", icons)
    load()
    assert "nearly blank" in caplog.text and "--no-colour" in caplog.text
    caplog.clear()
    np.testing.assert_array_equal(every(load(colour=False))[0], icons)
    assert not caplog.text


@pytest.mark.parametrize("channels", [1, 2, 3, 5, 64])
def test_a_composite_shows_every_channel(channels):
    shown = composite(255 * np.vstack([np.eye(channels), np.ones(channels), np.zeros(channels)]))
    assert shown[:-2].max(1).min() > 30 and shown[-2:].tolist() == [[255] * 3, [0] * 3]


def test_the_reported_folders(caplog):
    folder = shared("samples/reported")
    assert len(np.unique(every(load(folder / "two_channel_stacks")), axis=0)) == 6
    load(folder / "white_icons")
    assert "nearly blank" in caplog.text
    catalog = load(folder / "images_subfolder").catalog
    assert catalog.class_names == ("a", "b") and len(catalog.labelled()) == 20
