"""Decodes image files inside the SavedModel's graph, to the pixels that `load_image` gives.

TensorFlow's decoders ignore EXIF orientation, and differ from Pillow on transparency and palettes,
so the files' headers are parsed here with tensor operations. Use `decode_files`.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.io.stack import PIXEL_LIMIT
from tf_equivariant.data.resizing import fill_missing, fit
from tf_equivariant.geometry.warping import to_uint8

_JPEG_APP1 = 0xE1  # the marker of the segment that holds EXIF
_JPEG_START_OF_SCAN = 0xDA
_EXIF_ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = b"tiff:Orientation"
_GIF_EXTENSION = 0x21
_GIF_GRAPHIC_CONTROL = 0xF9  # the extension that names the transparent colour


def decode_files(files: tf.Tensor, image: ImageFormat) -> tf.Tensor:
    """Turns JPEG, PNG, WebP, GIF and BMP files, string [N], into prepared images [N, *image.shape].

    Anything else, and a file past the pixel limit, fails with `InvalidArgumentError`.
    """
    return _decoder(image)(files)


# Tracing it is a third of a small model's export, and a search exports once for each trial.
@functools.cache
def _decoder(image: ImageFormat) -> Callable[[tf.Tensor], tf.Tensor]:
    def one(content: tf.Tensor) -> tf.Tensor:
        file = _File(content)
        orientation = _orientation(file)
        if not image.intensity:
            return eight_bit(file, orientation)
        is_16_bit = file.is_png & (file.number(24, 1, True) == 16)
        return tf.cond(
            is_16_bit,
            lambda: fit(_oriented(_high_bit_depth_png(file, image), orientation)[None], image)[0],
            lambda: eight_bit(file, orientation),
        )

    def eight_bit(file: _File, orientation: tf.Tensor) -> tf.Tensor:
        readers: list[tuple[tf.Tensor, Callable[[], tf.Tensor]]] = [
            (file.is_jpeg, lambda: _jpeg(file)),
            (file.is_png, lambda: _png(file, image)),
            (file.has(0, b"RIFF") & file.has(8, b"WEBP"), lambda: _webp(file)),
            (file.has(0, b"GIF8"), lambda: _gif(file)),
            (file.has(0, b"BM"), lambda: _bmp(file)),
        ]
        known = tf.stack([found for found, _ in readers])
        message = "image_bytes must be JPEG, PNG, WebP, GIF or BMP"
        with tf.control_dependencies([tf.Assert(tf.reduce_any(known), [message])]):
            branch = tf.argmax(tf.cast(known, tf.int32), output_type=tf.int32)
        pixels = tf.switch_case(branch, [read for _, read in readers])
        pixels = tf.ensure_shape(pixels, [None, None, 3])
        pixels = tf.gather(pixels, image.picked, axis=2) if image.picked else pixels
        return fit(_oriented(fill_missing(pixels, image), orientation)[None], image)[0]

    # Few files are decoded at a time, since each is held at full size.
    spec = tf.TensorSpec(image.shape, image.dtype)
    return tf.function(
        lambda files: tf.map_fn(one, files, fn_output_signature=spec, parallel_iterations=4),
        input_signature=[tf.TensorSpec([None], tf.string)],
        autograph=False,
    )


class _File:
    """Reads headers. A read past the end gives 0, and the decoder then reports the fault."""

    def __init__(self, content: tf.Tensor) -> None:
        self.content = content
        self.bytes = tf.concat([tf.io.decode_raw(content, tf.uint8), [0]], 0)
        self.size = tf.size(self.bytes, tf.int64)
        self.is_jpeg, self.is_png = self.has(0, b"\xff\xd8"), self.has(0, b"\x89PNG")

    def at(self, offsets: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self.bytes, tf.minimum(offsets, self.size - 1)), tf.int64)

    def has(self, start: tf.Tensor | int, text: bytes) -> tf.Tensor:
        return tf.reduce_all(self.at(start + tf.range(len(text), dtype=tf.int64)) == list(text))

    def number(self, start: Any, length: int, big_endian: Any) -> tf.Tensor:
        """Reads an unsigned integer of `length` bytes at each offset in `start`."""
        offsets = tf.cast(start, tf.int64)[..., None] + tf.range(length, dtype=tf.int64)
        powers = tf.constant([256**power for power in range(length)], tf.int64)
        return tf.reduce_sum(self.at(offsets) * tf.where(big_endian, powers[::-1], powers), -1)

    def find(self, text: bytes) -> tf.Tensor:
        """Returns the offset of the text's first occurrence, or else the file's length."""
        before = tf.raw_ops.StringSplitV2(input=self.content[None], sep=text, maxsplit=1).values[0]
        return tf.cast(tf.strings.length(before), tf.int64)

    def within_limit(self, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        """Returns the content, after checking the image's size against the pixel limit."""
        small = tf.cast(height, tf.float64) * tf.cast(width, tf.float64) <= PIXEL_LIMIT
        message = f"an image has more than the limit of {PIXEL_LIMIT:,} pixels"
        with tf.control_dependencies([tf.Assert(small, [message])]):
            return tf.identity(self.content)


def _jpeg(file: _File) -> tf.Tensor:
    shape = tf.image.extract_jpeg_shape(file.content)
    content = file.within_limit(shape[0], shape[1])
    # The default inverse DCT differs from Pillow's by up to 6 of 255.
    return tf.io.decode_jpeg(content, channels=3, dct_method="INTEGER_ACCURATE")


def _oriented(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Rotates and flips [H, W, C] as an EXIF orientation says."""
    channels = pixels.shape[-1]

    def when(values: list[int], change: Callable, x: tf.Tensor) -> tf.Tensor:
        return tf.cond(tf.reduce_any(orientation == values), lambda: change(x), lambda: x)

    pixels = when([5, 6, 7, 8], lambda x: tf.transpose(x, [1, 0, 2]), pixels)
    pixels = when([2, 3, 6, 7], lambda x: tf.reverse(x, [1]), pixels)
    pixels = when([3, 4, 7, 8], lambda x: tf.reverse(x, [0]), pixels)
    return tf.ensure_shape(pixels, [None, None, channels])


def _orientation(file: _File) -> tf.Tensor:
    """Returns the orientation of a JPEG, PNG or WebP file, or 0.

    As in Pillow, XMP is read only if EXIF has no orientation.
    """
    kinds = [file.is_jpeg, file.is_png, file.has(8, b"WEBP")]
    finders = [
        lambda: _jpeg_exif(file),
        lambda: _exif_chunk(file, is_png=True),
        lambda: _exif_chunk(file, is_png=False),
        lambda: file.size,
    ]
    branch = tf.argmax(tf.cast([*kinds, True], tf.int32), output_type=tf.int32)
    orientation = _exif_orientation(file, tf.switch_case(branch, finders))
    may_have_xmp = (orientation == 0) & tf.reduce_any(kinds)
    return tf.cond(may_have_xmp, lambda: _xmp_orientation(file), lambda: orientation)


def _jpeg_exif(file: _File) -> tf.Tensor:
    """Walks a JPEG's segments; returns the offset of its EXIF block, or the end of the file."""

    def is_exif(offset: tf.Tensor) -> tf.Tensor:
        return (file.at(offset + 1) == _JPEG_APP1) & file.has(offset + 4, b"Exif\0\0")

    def searching(offset: tf.Tensor) -> tf.Tensor:
        in_header = (file.at(offset) == 0xFF) & (file.at(offset + 1) != _JPEG_START_OF_SCAN)
        return in_header & ~is_exif(offset)

    def advance(offset: tf.Tensor) -> list[tf.Tensor]:
        padding = file.at(offset + 1) == 0xFF
        return [tf.where(padding, offset + 1, offset + 2 + file.number(offset + 2, 2, True))]

    (offset,) = tf.while_loop(searching, advance, [tf.constant(2, tf.int64)])
    return tf.where(is_exif(offset), offset + 4, file.size)


def _exif_chunk(file: _File, is_png: bool) -> tf.Tensor:
    """Walks a PNG's or WebP's chunks; returns the offset of its EXIF block, or one past the end."""
    # A chunk has a name and a length of 4 bytes each, in either order, and then its data.
    name, first, name_at, length_at = (b"eXIf", 8, 4, 0) if is_png else (b"EXIF", 12, 0, 4)

    def searching(offset: tf.Tensor) -> tf.Tensor:
        return (offset < file.size - 8) & ~file.has(offset + name_at, name)

    def advance(offset: tf.Tensor) -> list[tf.Tensor]:
        length = file.number(offset + length_at, 4, is_png)
        # PNG's chunks end in a checksum, and WebP's are padded to an even length.
        return [offset + 8 + length + (4 if is_png else length % 2)]

    # A large PNG has thousands of chunks, and few have this one.
    is_absent = file.find(name) == file.size - 1
    start = tf.where(is_absent, file.size, tf.constant(first, tf.int64))
    return tf.while_loop(searching, advance, [start])[0] + 8


def _xmp_orientation(file: _File) -> tf.Tensor:
    end = file.find(_XMP_ORIENTATION) + len(_XMP_ORIENTATION)
    # The digit follows `="` in an attribute, and `>` in an element.
    digit = file.at(tf.where(file.has(end, b">"), end + 1, end + 2))
    return digit - ord("0")


def _exif_orientation(file: _File, block: tf.Tensor) -> tf.Tensor:
    """Returns the orientation in the EXIF block at this offset, or 0."""
    tiff = tf.where(file.has(block, b"Exif\0\0"), block + 6, block)
    big_endian = file.has(tiff, b"MM")
    directory = tiff + file.number(tiff + 4, 4, big_endian)
    is_tiff = big_endian | file.has(tiff, b"II")
    count = file.number(directory, 2, big_endian) * tf.cast(is_tiff, tf.int64)
    entries = directory + 2 + 12 * tf.range(count)
    tags = file.number(entries, 2, big_endian)
    wanted = tf.boolean_mask(entries, tags == _EXIF_ORIENTATION_TAG)[:1]
    is_long = file.number(wanted + 2, 2, big_endian) == 4
    long, short = (file.number(wanted + 8, length, big_endian) for length in (4, 2))
    return tf.reduce_sum(tf.where(is_long, long, short))


def _png(file: _File, image: ImageFormat) -> tf.Tensor:
    """Returns uint8 [H, W, 3], for a model of 8-bit images."""
    content = file.within_limit(file.number(20, 4, True), file.number(16, 4, True))

    def sixteen_bit() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(content, channels=4, dtype=tf.uint16), tf.float32)
        black, white = image.intensity_range or (0, 65_535)
        colours = (values[..., :3] - black) * (255 / (white - black))
        return to_uint8(tf.concat([colours, values[..., 3:] / 257], -1))

    def eight_bit() -> tf.Tensor:
        rgba = tf.io.decode_png(content, channels=4)
        # Where TensorFlow adds the alpha, it writes 2^depth − 1 for opaque, not 255.
        added = tf.reduce_all(rgba[..., 3] == tf.cast(2**depth - 1, tf.uint8))
        return tf.maximum(rgba, tf.cast(added, tf.uint8) * [0, 0, 0, 255])

    depth = file.number(24, 1, True)
    return _on_white(tf.cond(depth == 16, sixteen_bit, eight_bit))


def _high_bit_depth_png(file: _File, image: ImageFormat) -> tf.Tensor:
    """Returns float32 [H, W, C] in 0–255, mapped by the model's own intensity range."""
    assert image.intensity
    content = file.within_limit(file.number(20, 4, True), file.number(16, 4, True))
    values = tf.cast(tf.io.decode_png(content, channels=4, dtype=tf.uint16), tf.float32)
    colours = tf.gather(values, image.picked, axis=2) if image.picked else values[..., :3]
    intensities = image.intensity.apply(colours, image.fill(colours.shape[2]), tf)
    return 255 - (255 - intensities) * (tf.round(values[..., 3:] / 257) / 255)


def _webp(file: _File) -> tf.Tensor:
    # The three kinds of first chunk each keep the size in their own way.
    lossy = file.number([28, 26], 2, False) % 2**14
    extended = file.number([27, 24], 3, False) + 1
    lossless = file.number(21, 4, False) // [2**14, 1] % 2**14 + 1
    simple = tf.where(file.has(12, b"VP8L"), lossless, lossy)
    size = tf.where(file.has(12, b"VP8X"), extended, simple)
    pixels = tf.io.decode_webp(file.within_limit(size[0], size[1]))[0]
    return tf.cond(tf.shape(pixels)[-1] == 4, lambda: _on_white(pixels), lambda: pixels)


def _gif(file: _File) -> tf.Tensor:
    content = file.within_limit(file.number(8, 2, False), file.number(6, 2, False))

    def advance(offset: tf.Tensor, control: tf.Tensor) -> list[tf.Tensor]:
        (end,) = tf.while_loop(
            lambda p: file.at(p) > 0, lambda p: [p + file.at(p) + 1], [offset + 2]
        )
        return [end + 1, tf.where(file.at(offset + 1) == _GIF_GRAPHIC_CONTROL, offset, control)]

    flags, zero = file.number(10, 1, False), tf.constant(0, tf.int64)
    first = 13 + flags // 128 * 3 * 2 ** (flags % 8 + 1)
    frame, control = tf.while_loop(
        lambda p, _: file.at(p) == _GIF_EXTENSION, advance, [first, zero]
    )

    def whitened() -> tf.Tensor:
        # TensorFlow draws the transparent colour black, so the file is changed to have it white.
        entry = tf.where(file.at(frame + 9) >= 128, frame + 10, 13) + 3 * file.at(control + 6)
        return _overwrite(_overwrite(content, entry, b"\xff" * 3), control + 3, b"\0")

    content = tf.cond((control > 0) & (file.at(control + 3) % 2 == 1), whitened, lambda: content)
    return tf.raw_ops.DecodeImage(contents=content, channels=3, expand_animations=False)


def _overwrite(content: tf.Tensor, start: tf.Tensor, text: bytes) -> tf.Tensor:
    bounds = tf.stack([0, start + len(text)]), tf.stack([start, -1])
    before, after = tf.unstack(tf.strings.substr(tf.stack([content] * 2), *bounds), 2)
    return before + text + after


def _bmp(file: _File) -> tf.Tensor:
    height = file.number(22, 4, False)  # Negative, in two's complement, if the top row is first.
    content = file.within_limit(tf.minimum(height, 2**32 - height), file.number(18, 4, False))
    pixels = tf.io.decode_bmp(content, channels=3)

    def through_palette() -> tf.Tensor:
        # TensorFlow takes the indices for intensities. An entry is blue, green, red and a spare.
        entries = 14 + file.number(14, 4, False) + 4 * tf.range(256, dtype=tf.int64)
        palette = tf.cast(file.at(entries[:, None] + [2, 1, 0]), tf.uint8)
        return tf.gather(palette, tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(file.number(28, 2, False) == 8, through_palette, lambda: pixels)


def _on_white(rgba: tf.Tensor) -> tf.Tensor:
    def blend() -> tf.Tensor:
        values = tf.cast(rgba, tf.int32)
        ink = (255 - values[..., :3]) * values[..., 3:]
        return tf.cast(255 - (ink + 127) // 255, tf.uint8)

    return tf.cond(tf.reduce_min(rgba[..., 3]) == 255, lambda: rgba[..., :3], blend)
