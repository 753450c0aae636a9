import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.helpers import picture, relative_error, save
from tf_equivariant import embed, load
from tf_equivariant.data.format import ImageFormat, Intensity
from tf_equivariant.data.images import conform, read_intensities
from tf_equivariant.exports.image_decoding import decode_files

FORMS = {
    "jpg": ["RGB", "L", "CMYK"],
    "png": ["RGB", "RGBA", "L", "LA", "P", "1"],
    "webp": ["RGB", "RGBA", "L"],
    "gif": ["P", "L"],
    "bmp": ["RGB", "RGBA", "L", "P"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    for suffix, modes in FORMS.items():
        for seed, mode in enumerate(modes):
            size = 21 + 9 * seed, 50 - 5 * seed
            rgba = np.dstack([picture(*size, seed), picture(*size, 99)[..., 0]])
            image = Image.fromarray(rgba if "A" in mode else rgba[..., :3]).convert(mode)
            save(folder / f"{mode}.{suffix}", image)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = "<>"[orientation % 2], "Maker", orientation
        save(folder / f"turned{orientation}.jpg", picture(), exif=exif, progressive=True)
        # An odd size, since WebP pads its chunks.
        for suffix in "png", "webp":
            save(folder / f"turned{orientation}.{suffix}", picture(21, 33, orientation), exif=exif)
    exif[0x0112] = 6
    deep = save(folder / "turned-deep.png", picture()[..., 0] * np.uint16(251), exif=exif)
    content = deep.read_bytes()
    start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    last = content[:start] + content[end:-12] + content[start:end] + content[-12:]
    (folder / "turned-after-its-pixels.png").write_bytes(last)
    save(folder / "xmp-attribute.jpg", picture(), xmp=b'<x tiff:Orientation="6"/>')
    save(folder / "xmp-element.webp", picture(), xmp=b"<tiff:Orientation>8</tiff:Orientation>")
    holed = picture().copy()
    holed[:9] = 7
    save(folder / "holed.png", holed)
    noise = np.random.default_rng(0).integers(0, 30, (1_500, 2_000, 3), np.uint8)
    save(folder / "large.jpg", picture(1_500, 2_000) // 2 + noise)
    save(folder / "lossless.webp", picture(), lossless=True)
    save(folder / "deep.png", picture()[..., 0] * np.uint16(251))
    keyed = Image.fromarray(picture()).quantize(4)
    for suffix in "gif", "png":
        save(folder / f"keyed.{suffix}", keyed, transparency=1, comment="x" * 300)
        save(folder / f"four-colours.{suffix}", keyed)
    save(folder / "local-palette.gif", keyed, transparency=2, include_color_table=True)
    for suffix in "gif", "webp", "png":
        later = [Image.fromarray(picture(seed=1))]
        save(folder / f"animated.{suffix}", picture(), save_all=True, append_images=later)
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    "image",
    [
        ImageFormat(20, 24, 3),
        ImageFormat(9, 9, 1, (100, 50_000), background=(200,), no_data_8bit=7),
        ImageFormat(
            9,
            9,
            3,
            pad=True,
            zoom=1.5,
            intensity=Intensity((100,), (9e3,), (5,)),
            background=(9, 99, 199),
        ),
    ],
)
def test_pixels_equal_load_images(files, image):
    decode = tf.function(lambda file: decode_files(file[None], image))
    errors = {}
    for path in files:
        wanted = conform(read_intensities(path, image)[None], image).astype(float)
        try:
            errors[path.name] = np.abs(
                decode(tf.constant(path.read_bytes())).numpy() - wanted
            ).max()
        except tf.errors.OpError as error:
            errors[path.name] = error.message[-150:]
    assert not {
        name: error for name, error in errors.items() if error != pytest.approx(0, abs=0.01)
    }


def test_one_request_of_mixed_files_gives_embeds_features(files, export):
    model = load(export)
    embed(model, files[0].parent, "features.npz")
    content = np.array([path.read_bytes() for path in files], object)
    served = model.run("encode_bytes", image_bytes=content)["features"]
    assert max(map(relative_error, served, np.load("features.npz")["features"])) < 1e-3


def test_undecodable_and_oversized_files_fail_the_request(export):
    model, huge = load(export), bytearray(save("x.png", picture()).read_bytes())
    huge[16:24] = struct.pack(">II", 9_000, 9_000)
    save("x.tif", picture())
    save("x.jpg", picture())
    cases = {
        b"": "must be JPEG",
        Path("x.tif").read_bytes(): "must be JPEG",
        Path("x.jpg").read_bytes()[:-150]: "Invalid JPEG",
        bytes(huge): "80,000,000 pixels",
    }
    for content, message in cases.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            model.run("encode_bytes", image_bytes=np.array([content], object))
