import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps

from tests.helpers import picture, save, shared
from tf_equivariant import UserError, load_image
from tf_equivariant.data.io import pillow

COLOUR = picture()
GREY = COLOUR[..., 0]


def assert_reads_as(path, wanted, levels=0.0, **options):
    found = load_image(path, **options)
    assert found.dtype == np.uint8 and found.shape == (*wanted.shape[:2], 3), path
    assert np.abs(found.astype(int) - np.atleast_3d(wanted)).mean() <= levels, path


@pytest.mark.parametrize("kind", ["colour", "grey"])
def test_shared_samples(kind):
    folder = shared(f"samples/{kind}")
    wanted = np.asarray(Image.open(folder.with_suffix(".png")).convert("RGB"))
    for path in folder.iterdir():
        assert_reads_as(path, wanted, 6)


def test_shared_broken_samples():
    for path in shared("samples/broken").iterdir():
        with pytest.raises(UserError, match=path.name):
            load_image(path)


@pytest.mark.parametrize(
    ("form", "mode"),
    [
        *[(form, "RGB") for form in ("JPEG", "WEBP", "AVIF", "BMP", "TIFF", "TGA", "JPEG2000")],
        *[("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB"), ("PNG", "RGBA"), ("WEBP", "RGBA")],
        *[("GIF", "P"), ("PNG", "P"), ("BMP", "P"), ("PPM", "RGB"), ("HEIF", "RGB")],
    ],
)
def test_formats_and_modes_are_read_by_content(form, mode):
    pillow_heif.register_heif_opener()
    image = Image.fromarray(COLOUR)
    path = save("misnamed.png", image.quantize() if mode == "P" else image.convert(mode), form)
    assert_reads_as(path, COLOUR, 4)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_equals_pillows(form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save("turned", COLOUR, form, exif=exif)
    assert_reads_as(path, np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB")))


def test_transparency_is_composited_on_white():
    alpha = np.broadcast_to(np.linspace(0, 255, 64).astype(np.uint8), GREY.shape)
    for pixels in COLOUR, GREY:
        wanted = 255 - (255 - np.atleast_3d(pixels)) * (alpha[..., None] / 255)
        assert_reads_as(save("alpha.png", np.dstack([pixels, alpha])), wanted, 0.5)
    keyed = Image.new("P", (4, 4))
    assert_reads_as(save("keyed.gif", keyed, transparency=0), np.full((4, 4), 255))


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("form", ["png", "tiff", "big-endian tiff", "deflated tiff"])
@pytest.mark.parametrize("white", [65_535, 4_095])
def test_high_bit_depth_images_are_scaled(pixels, form, white):
    deep = (pixels * (white / 255)).round().astype(np.uint16)
    if form == "png":
        tf.io.write_file("deep", tf.io.encode_png(np.atleast_3d(deep)))
    else:
        order, packing = ">" if "big" in form else "<", "zlib" if "deflated" in form else None
        tifffile.imwrite("deep", deep, byteorder=order, compression=packing)
    assert_reads_as("deep", pixels, intensity_range=(0, white) if white == 4_095 else None)


def test_floats_run_from_zero_to_one_or_need_a_range():
    assert_reads_as(save("unit.tif", np.float32(GREY / 255)), GREY)
    path = save("counts.tif", np.float32(GREY) * 10)
    with pytest.raises(UserError, match="--intensity-range"):
        load_image(path)
    assert_reads_as(path, GREY, intensity_range=(0, 2_550))


def test_the_first_frame_is_read():
    other = Image.fromarray(255 - COLOUR)
    assert_reads_as(save("pages.tif", COLOUR, save_all=True, append_images=[other]), COLOUR)


def test_broken_files_say_why():
    whole = save("whole.jpg", COLOUR).read_bytes()
    for content, reason in {b"": "empty", b"<html>": "not an image", whole[:-90]: "trunc"}.items():
        Path("x.jpg").write_bytes(content)
        with pytest.raises(UserError, match=f"x.jpg: .*{reason}"):
            load_image("x.jpg")
    with pytest.raises(UserError, match="No such file"):
        load_image("absent.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(side):
    content = bytearray(save("huge.png", GREY).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(UserError, match=r"huge.png: .* 80,000,000 pixels"):
        load_image("huge.png")


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    pillow_heif.register_heif_opener()
    path = save("phone.heic", COLOUR)
    others = tuple(name for name in pillow._formats() if name != "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(pillow, "_formats", lambda: others)
    with pytest.raises(UserError, match=r"\[heic\]"):
        load_image(path)


def test_postscript_is_never_run():
    with pytest.raises(UserError, match="not an image"):
        load_image(save("figure.png", COLOUR, "EPS"))
