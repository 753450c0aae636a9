"""Reading single image files.

`load_image` gives 8-bit RGB, `read_frames` the stored values, and `read_intensities` what a model
takes. `conform` then brings that to the model's shape.
"""

import logging

import numpy as np

from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.core.pictures import composite
from tf_equivariant.data.format import ImageFormat, IntensityRange
from tf_equivariant.data.frames import frame_of, whole_stack
from tf_equivariant.data.id_matching import locate_image
from tf_equivariant.data.io import UnreadableImage, open_stack, reading

logger = logging.getLogger(__name__)

# The most that `read_frames` holds in memory.
_BYTE_LIMIT = 2**32


def load_image(path: PathLike, intensity_range: IntensityRange = None) -> np.ndarray:
    """Reads a grey or colour picture, by its content; returns uint8 [H, W, 3], upright.

    Transparency is composited on white, and missing pixels are black. Of several frames or pages,
    the first is read.

    Args:
        path: The file. It may have up to 80 million pixels.
        intensity_range: The values of black and white in a file of more than 8 bits. By default,
            0 and 65,535 for integers, and 0 and 1 for floats.

    Raises:
        UserError: If the file cannot be read, with the reason.

    Example:
        >>> from PIL import Image
        >>> from tf_equivariant import load_image
        >>> Image.new("L", (30, 20)).save("grey.png")
        >>> load_image("grey.png").shape
        (20, 30, 3)
    """
    return composite(read_intensities(path, ImageFormat(0, 0, 3, intensity_range, frames="first")))


def read_frames(path: PathLike, channels: int | None = None) -> np.ndarray:
    """Reads the values that a file stores, in its own type; returns [T, H, W, C], upright.

    T is time or depth, and 1 for a still. Several such axes are joined in the file's order.

    Args:
        path: A TIFF, `.npy`, FITS, MRC or DICOM file, or any picture, of up to 4 GiB of values.
        channels: How many it has. This decides only where the file does not name its axes; without
            it, unnamed pages are frames.

    Raises:
        UserError: If the file cannot be read, with the reason.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant import read_frames
        >>> np.save("stack.npy", np.zeros((5, 20, 30), np.uint16))
        >>> read_frames("stack.npy").shape
        (5, 20, 30, 1)
        >>> read_frames("stack.npy", channels=5).shape
        (1, 20, 30, 5)
    """
    path = as_path(path, "the image")
    with open_stack(path, channels) as stack:
        if stack.count * np.prod(stack.shape, dtype=float) * stack.dtype.itemsize > _BYTE_LIMIT:
            raise UnreadableImage(path, "it holds more than the limit of 4 GiB of values; split it")
        frames = np.empty((stack.count, *stack.shape), stack.dtype)
        for number in range(stack.count):
            frames[number] = stack.frame(number)
        for note in stack.notes:
            logger.warning("%s: %s", path, note)
    return frames


def read_intensities(name: PathLike, image: ImageFormat) -> np.ndarray:
    """Reads a file, or `FILE#INDEX`, as a model does; returns intensities [H, W, C], unresized."""
    path, number = locate_image(as_path(name, "the image"))
    with open_stack(path, image.bands) as stack, reading(path):
        if number is None:
            frame = whole_stack(stack, image.frames, image.no_data)
        elif number < stack.count:
            frame = frame_of(stack, number)
        else:
            raise UnreadableImage(name, f"it has only {stack.count} frames, which count from 0")
        pixels = frame.intensities(image)
    if note := frame.form(image).note:
        logger.warning("%s: %s", path, note)
    return pixels if image.bands else as_rgb(pixels, image)


def as_rgb(pixels: np.ndarray, image: ImageFormat) -> np.ndarray:
    """Gives 8-bit grey three channels, as the export's decoders do, so that both round alike."""
    return pixels if image.intensity or pixels.shape[2] == 3 else pixels.repeat(3, 2)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Returns intensities [H, W, C] as float32 [H, W, `channels`], from grey to RGB or back."""
    pixels = pixels.astype(np.float32)
    if pixels.shape[2] <= channels:
        return np.repeat(pixels, channels // pixels.shape[2], 2)
    from tf_equivariant.geometry.warping import luma  # This loads TensorFlow.

    return np.asarray(luma(pixels))


def conform(images: np.ndarray, image: ImageFormat) -> np.ndarray:
    """Prepares intensities [N, H, W, C] of any size, uint8 or float32, as the export does."""
    if images.shape[1:] == image.shape and not image.rescales:
        return image.unpack(image.pack(images))
    # Imported here, so that work on feature files does not wait for TensorFlow.
    from tf_equivariant.data.resizing import traced_fit

    return traced_fit(image, images.shape[-1], images.dtype.name)(images).numpy()
