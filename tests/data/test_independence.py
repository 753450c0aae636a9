"""An image's values do not depend on its batch, or on its neighbours in a folder."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

from tests.helpers import picture, pictures, save
from tf_equivariant import UserError, load_image
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data import folder
from tf_equivariant.data.format import ImageFormat, Intensity
from tf_equivariant.data.loading import load_dataset, select
from tf_equivariant.data.resizing import to_intensities

LEVELS = pictures(4, 16, 16, 1)
NOISE = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 4), np.uint8)
RADIUS = np.hypot(*np.mgrid[-16:16, -16:16])
EIGHT_BIT = ImageFormat(16, 16, 1)


@pytest.fixture(autouse=True)
def _set_folder(_own_folder):
    Path("set").mkdir()


def load(image=None, data="set", **settings):
    return load_dataset(DataSettings(data, "all", **settings), image)


def every(dataset):
    return dataset.read(slice(None))


def load_array(images, image=None):
    np.savez("x.npz", images=images)
    return load(image, "x.npz")


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int16, np.uint16, np.uint8])
def test_a_high_bit_depth_model_reads_dim_and_bright_batches_alike(dtype):
    image = dataclasses.replace(EIGHT_BIT, intensity=Intensity((0,), (4_080,)))
    dim = LEVELS.astype(dtype)
    wanted = LEVELS / (1 if dtype == np.uint8 else 16)
    for images in dim, np.concatenate([dim, dim * 16]):
        np.testing.assert_allclose(every(load_array(images, image))[:4], wanted, atol=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int16])
def test_an_8_bit_model_reads_dim_and_bright_batches_alike(dtype, caplog):
    dim = (LEVELS // 16).astype(dtype)
    for images in dim, np.concatenate([dim, LEVELS.astype(dtype)]):
        np.testing.assert_array_equal(every(load_array(images, EIGHT_BIT))[:4], dim)
    assert "white is read" not in caplog.text


def test_images_in_two_units_get_a_warning_and_keep_their_own(caplog):
    mixed = np.concatenate([LEVELS / 255, LEVELS])
    np.testing.assert_array_equal(every(load_array(mixed, EIGHT_BIT)), [*LEVELS, *LEVELS])
    assert "--intensity-range 0 255" in caplog.text


def test_a_model_keeps_the_units_of_a_set_with_a_nearly_black_image():
    images = np.float32([*LEVELS, LEVELS[0] > 128])
    trained = load_array(images)
    np.testing.assert_array_equal(every(trained), images)
    assert load_array(images, trained.format).fingerprint() == trained.fingerprint()
    np.testing.assert_array_equal(every(load_array(images[4:], trained.format)), images[4:])


def test_an_arrays_frames_have_the_intensities_that_the_model_gets():
    np.savez("x.npz", images=np.float32(LEVELS))
    selection = select(DataSettings("x.npz"), EIGHT_BIT)
    frames = selection.source.specimens(selection.rows, 4)
    np.testing.assert_array_equal([frame.intensities(EIGHT_BIT) for frame in frames], LEVELS)


@pytest.mark.parametrize("stored_as_rgb", [True, False])
def test_one_colour_file_among_grey_ones_keeps_its_colour(stored_as_rgb, monkeypatch):
    grey = LEVELS[0].repeat(3, 2)
    for number in range(100):
        save(f"set/{number:03d}.png", grey if stored_as_rgb else grey[..., 0])
    assert load().format.channels == 1
    save("set/050.png", colour := picture(16, 16))
    np.testing.assert_array_equal(every(load())[49:51], [grey, colour])
    monkeypatch.setattr(folder, "may_have_colour", lambda _: pytest.fail("the answer is cached"))
    assert load().format.channels == 3


def test_one_colour_image_in_a_grey_array_keeps_its_colour():
    images = LEVELS[:1].repeat(100, 0).repeat(3, 3)
    images[50] = picture(16, 16)
    np.testing.assert_array_equal(every(load_array(images)), images)


@pytest.mark.parametrize(
    ("fourth", "suffix"),
    [
        (NOISE[0, ..., 3] // 16, "tif"),
        (NOISE[0, ..., 3] // 16, "png"),
        (NOISE[0, ..., 3], "tif"),
        (np.where(RADIUS < 9, 255, NOISE[0, ..., 3] // 8), "tif"),
        (255 * np.exp(-(RADIUS**2) / 50), "tif"),
        (0, "tif"),
    ],
    ids=["dim", "dim PNG", "bright", "saturated", "smooth", "empty"],
)
def test_a_fourth_stain_is_not_transparency(fourth, suffix):
    stains = NOISE.copy()
    stains[..., 3] = fourth
    for number, image in enumerate(stains):
        (tifffile.imwrite if suffix == "tif" else save)(f"set/{number}.{suffix}", image)
    np.testing.assert_array_equal(every(load()), stains)
    if suffix == "tif":
        np.testing.assert_array_equal(load_image("set/0.tif"), stains[0, ..., :3])


@pytest.mark.parametrize(
    "alpha",
    [255, 100, 255 * np.clip(6 - RADIUS / 2, 0, 1), np.linspace(0, 255, 32)],
    ids=["opaque", "translucent", "cut-out", "gradient"],
)
@pytest.mark.parametrize(
    ("suffix", "write"), [("tif", tifffile.imwrite), ("tif", save), ("png", save)]
)
def test_real_transparency_is_composited_on_white(alpha, suffix, write):
    rgba = NOISE[0].copy()
    rgba[..., 3] = alpha
    write(f"set/0.{suffix}", rgba)
    wanted = Image.alpha_composite(Image.new("RGBA", (32, 32), "white"), Image.fromarray(rgba))
    np.testing.assert_allclose(every(load())[0], np.asarray(wanted, int)[..., :3], atol=1)


def no_data_tag(value):
    return {"extratags": [(42113, "s", 0, str(value))]}


@pytest.mark.parametrize(("tags", "flags"), [(no_data_tag(0), {}), ({}, {"no_data": 0})])
def test_missing_8_bit_pixels_become_the_background(tags, flags):
    wanted = np.full((16, 16, 3), (90, 100, 110), np.uint8)
    wanted[12, 8] = 255, 0, 0
    stored = wanted.copy()
    stored[:10] = 0
    tifffile.imwrite("set/0.tif", stored, **tags)
    dataset = load(**flags)
    np.testing.assert_array_equal(every(dataset)[0], wanted)
    other = dataclasses.replace(dataset.format, background=(1, 2, 3))
    assert every(load(other))[0, 0, 0].tolist() == [1, 2, 3]
    if flags:
        served = to_intensities(tf.constant(stored[None], tf.float32), dataset.format)
        np.testing.assert_array_equal(served[0], wanted)


def test_missing_8_bit_pixels_stay_out_of_a_mean():
    stack = np.full((2, 16, 16), 100, np.uint8)
    stack[0, :8] = stack[1, :4] = 255
    tifffile.imwrite("set/0.tif", stack, **no_data_tag(255))
    assert (every(load(frames="mean")) == 100).all()
    assert load_image("set/0.tif")[[0, 15], 0, 0].tolist() == [0, 100]


def test_one_files_no_data_value_does_not_mark_its_neighbours_pixels():
    values = np.full((16, 16), 1_000, np.uint16)
    values[8, 8] = 0
    tifffile.imwrite("set/0.tif", values, **no_data_tag(0))
    tifffile.imwrite("set/1.tif", values)
    assert every(load(intensity_range=(0, 1_000)))[:, 8, 8, 0].tolist() == [255, 0]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.tif", "{}_masks.tif"),
        ("{}.jpg", "{}_cp_masks.png"),
        ("{}_img.png", "{}_mask.png"),
        ("{}.png", "mask_{}.png"),
        ("images/{}.jpg", "masks/{}.png"),
        ("all/{}.png", "ground_truth/all/{}_mask.png"),
    ],
)
def test_masks_beside_their_images_are_left_out_and_named(image, mask, caplog):
    for number in range(3):
        save(Path("set", image.format(number)), NOISE[number, ..., 0])
        save(Path("set", mask.format(number)), np.uint8(4 * number > RADIUS))
    catalog = load().catalog
    assert list(catalog.ids) == list(map(image.format, range(3))) and catalog.labels is None
    assert f"3 segmentation masks, such as {mask.format(0)}" in caplog.text
    assert len(load(keep_masks=True)) == 6


def test_what_is_only_named_like_a_mask_is_kept():
    drawing = np.uint8(255 * (RADIUS < 9))
    for name in "anna.png", "anna_mask.png", "faces/1.png", "with_mask/1.png":
        save(Path("set", name), NOISE[0, ..., :3])
    for name in "hats/2.png", "masks/2.png", "alone_mask.png":
        save(Path("set", name), drawing)
    assert len(load()) == 7


def test_an_archive_is_refused_with_advice():
    Path("photos.zip").write_bytes(b"PK\x05\x06" + bytes(18))
    with pytest.raises(UserError, match="unpack it"):
        load(data="photos.zip")
