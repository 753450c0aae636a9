"""Choosing an `ImageFormat` from the flags and a sample of the images.

`choose_format` decides the channels, the size, the intensity range and the background. When a run
starts from another's weights, `inherit_settings` comes before it and `inherit_calibration` after.
"""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError, counted
from tf_equivariant.core.pictures import border_pixels, median_intensity
from tf_equivariant.core.settings import MOST_CHANNELS, DataSettings
from tf_equivariant.data.dataset import Source
from tf_equivariant.data.format import ImageFormat, Intensity, IntensityRange
from tf_equivariant.data.frames import Frame, is_opacity
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.io.stack import USUAL_CHANNELS
from tf_equivariant.data.regions.boxes import frames_of

logger = logging.getLogger(__name__)

# The sizes of these samples trade start-up time against the risk of missing unusual images.
# The number of images that decide the channels, the size and the background.
_SUMMARISED_IMAGES = 32
# The number of images that decide the intensity range and the scale of --keep-size.
_SAMPLED_IMAGES = 256
# Fewer are sampled if they are large, so that about this many values are decoded.
_MOST_SAMPLED_VALUES = 200_000_000
# The pixels that each image gives to the intensity quantiles.
_QUANTILE_PIXELS = 4_096
# The pixels that each image gives to the background, so that large ones do not outweigh the rest.
_BORDER_PIXELS = 64

# The longest side, in pixels, without --image-size. It trades detail against training time.
_LARGEST_DEFAULT_SIDE = 64
# With --keep-size, this fraction of the images fit at the common scale. The rest are shrunk.
_FITTING_FRACTION = 0.95
# This fraction of all pixels may be darker than black, and as many brighter than white.
_CLIPPED_FRACTION = 0.001
# The largest k of an asinh stretch. Without a limit, k is infinite where the median is black.
_LARGEST_BEND = 1_000
# A larger no-data value does not fit in float32.
_FLOAT32_LIMIT = 3.41e38


class _Summary(NamedTuple):
    """What the choice needs to know of one sampled image."""

    size: tuple[int, int]
    channels: int
    pages: int  # The number of pages that could be frames or channels, or 0.
    is_picture: bool
    has_colour: bool
    border: Frame  # Some pixels of its border, as an image [P, 1, C] of the same file.


def choose_format(source: Source, rows: np.ndarray) -> ImageFormat:
    """Returns a format that suits these rows of the source, and honours its settings.

    It sets `source.channels` if the files leave open what their pages are.
    """
    source.settle_bit_depth()
    settings = source.settings
    seen = [*map(_summarise, source.specimens(rows, _SUMMARISED_IMAGES))]
    if pages := _pages_as_channels(seen, source):
        source.channels = pages
        seen = [*map(_summarise, source.specimens(rows, _SUMMARISED_IMAGES))]
    bands = _bands(seen, source)
    if bands:
        seen = [each for each in seen if each.channels == bands]
    picked = settings.pick_channels or ()
    channels = len(picked) or bands or settings.channels
    if not channels:
        channels = 3 if any(each.has_colour for each in seen) or source.has_colour(rows) else 1
    if settings.colour and channels != 3:
        raise UserError(f"--colour needs three channels, not {channels}; see --pick-channels")
    fit = settings.fit or ("pad" if settings.keep_size else "")
    image = ImageFormat(
        *_size([each.size for each in seen], settings, fit == "pad"),
        channels,
        settings.intensity_range,
        centre_crop=fit == "crop",
        pad=fit == "pad",
        zoom=settings.zoom,
        bands=bands,
        picked=picked,
        colour=not bands or bool(settings.colour),
        frames=settings.frames,
        no_data_8bit=_no_data_8bit(settings.no_data, seen),
    )
    if settings.keep_size:
        sizes = np.array([frame.values.shape[:2] for frame in _sample(source, rows)] or [(1, 1)])
        excess = np.quantile((sizes / settings.zoom / image.shape[:2]).max(1), _FITTING_FRACTION)
        image = dataclasses.replace(image, scale=round(1 / float(excess), 6))
    image = dataclasses.replace(image, intensity=_intensity(source, rows, image, seen))
    return dataclasses.replace(image, background=_background(seen, image))


def background_of(images: np.ndarray) -> tuple[float, ...]:
    """Returns the `ImageFormat.background` of prepared images [N, H, W, C]."""
    medians = median_intensity(np.vstack([border_pixels(image) for image in images]))
    return tuple(medians.round().tolist()) if medians.any() else ()


def inherit_settings(settings: DataSettings, image: ImageFormat) -> DataSettings:
    """Returns the settings, with what they leave open taken from another run's format."""
    fit: Any = "crop" if image.centre_crop else "pad" if image.pad else None
    return dataclasses.replace(
        settings,
        image_size=settings.image_size or image.shape[:2],
        channels=settings.channels or (None if image.bands else image.channels),
        pick_channels=settings.pick_channels or image.picked or None,
        intensity_range=settings.intensity_range or image.intensity_range,
        fit=settings.fit or (None if settings.keep_size else fit),
        zoom=image.zoom if settings.zoom == 1 else settings.zoom,
    )


def inherit_calibration(
    own: ImageFormat, other: ImageFormat, settings: DataSettings
) -> ImageFormat:
    """Keeps another run's range and scale where they apply: its weights were learned on them."""
    same = (own.bands, own.picked) == (other.bands, other.picked)
    asked = settings.intensity_range or settings.intensity_curve or settings.no_data is not None
    if own.intensity and other.intensity and same and not asked:
        own = dataclasses.replace(own, intensity=other.intensity, background=other.background)
    if own.pad and other.scale and (own.shape, own.zoom) == (other.shape, other.zoom):
        own = dataclasses.replace(own, scale=other.scale)
    return own


def _summarise(frame: Frame) -> _Summary:
    values, stack = frame.values, frame.stack
    rows = values[:: max(len(values) // 64, 1)]
    picture = frame.is_picture
    if picture and stack.alpha and stack.colours == 3 and not frame.is_deep:
        picture = is_opacity(values[..., -1], 255, stack.alpha_by_default)
    elif picture and frame.is_deep and values.shape[2] > 1 and stack.mode != "P":
        # Programs tag any three or four channels as RGB or RGBA. A real picture uses its range.
        white, peaks = stack.white, np.fmax.reduce(rows, (0, 1))
        bright = white / 4 <= peaks[: stack.colours].max() <= 1.03 * white
        picture = (bright or stack.colours == 1) and (not stack.alpha or peaks[-1] == white)
    height, width, channels = values.shape
    # The stack's `frame` is dropped, since it would keep the whole image in memory.
    border = dataclasses.replace(
        frame,
        values=_sample_border(values),
        stack=dataclasses.replace(stack, frame=np.zeros),
        missing=None if frame.missing is None else _sample_border(frame.missing),
    )
    return _Summary(
        size=(height, width),
        channels=channels,
        pages=stack.count if stack.frames_may_be_channels else 0,
        is_picture=bool(picture),
        has_colour=frame.has_colour,
        border=border,
    )


def _sample_border(values: np.ndarray) -> np.ndarray:
    """Returns evenly spaced pixels from the border of [H, W, C], as [P, 1, C]."""
    border = border_pixels(values)
    return border[np.linspace(0, len(border) - 1, _BORDER_PIXELS).astype(int), None]


def _no_data_8bit(given: float | None, seen: list[_Summary]) -> int | None:
    if given is None or given not in range(256) or all(each.border.is_deep for each in seen):
        return None
    return int(given)


def _pages_as_channels(seen: list[_Summary], source: Source) -> int | None:
    """Returns the number of channels, if most files have the same few unnamed pages."""
    settings, counts = source.settings, Counter(each.pages for each in seen)
    pages, files = counts.most_common(1)[0] if counts else (0, 0)
    if not pages or settings.frames or source.channels or 2 * files <= len(seen):
        return None
    first = (
        frames_of(source.catalog.ids[:1])[0] if source.catalog.regions else source.catalog.ids[0]
    )
    if file_and_frame(first)[1] is not None:
        if pages <= USUAL_CHANNELS:
            logger.info(
                "The file's %d pages are read as frames; --channels %d makes them one image.",
                *(pages, pages),
            )
        return None
    if pages > USUAL_CHANNELS and not settings.pick_channels:
        return None
    logger.warning(
        "the files do not say what their %d pages are, so they are read as channels; "
        "--channels %d says so, and --frames each, mean, max or first makes them frames",
        *(pages, pages),
    )
    return pages


def _bands(seen: list[_Summary], source: Source) -> int | None:
    """Returns the files' number of channels; or None if they are pictures, grey or colour."""
    settings, asked = source.settings, source.channels
    if not seen:
        return None
    count = Counter(each.channels for each in seen).most_common(1)[0][0]
    if picked := settings.pick_channels:
        if max(picked) >= count:
            raise UserError(f"--pick-channels counts from 0, and the data has {count} channels")
        return count
    mostly_pictures = 2 * sum(each.is_picture for each in seen) > len(seen)
    pictures = mostly_pictures and settings.colour is not False
    if asked != count or asked in (1, 3):
        could_be = all(each.border.stack.colours for each in seen if each.channels == count)
        if (pictures or count == 1) and asked in (None, 1, 3):
            return None
        if asked in (1, 3) and asked != count and could_be:
            return None
    if asked not in (None, count):
        raise UserError(
            f"--channels {asked} does not fit data of {counted(count, 'channel')}; "
            "leave it out, or choose some with --pick-channels"
        )
    if count > MOST_CHANNELS:
        raise UserError(
            f"the data has {count} channels, and the limit is {MOST_CHANNELS}; "
            "choose some with --pick-channels"
        )
    return count


def _size(sizes: list[tuple[int, int]], settings: DataSettings, pad: bool) -> tuple[int, int]:
    if settings.image_size:
        return settings.image_size
    kept = (np.array(sizes or [(0, 0)]) / settings.zoom).round().astype(int)
    if (kept == kept[0]).all() and kept.max() <= _LARGEST_DEFAULT_SIDE:
        height, width = kept[0].tolist()
    else:
        quantile = _FITTING_FRACTION if settings.keep_size else 0.5
        usual = np.quantile(kept.max(1), quantile) if pad else np.median(kept)
        height = width = int(min(usual, _LARGEST_DEFAULT_SIDE))
    return max(height, 4), max(width, 4)


def _sample(source: Source, rows: np.ndarray) -> Iterator[Frame]:
    count = _SAMPLED_IMAGES
    if first := next(source.specimens(rows, 1), None):
        affordable = _MOST_SAMPLED_VALUES // first.values.size
        count = min(max(affordable, _SUMMARISED_IMAGES // 2), count)
    return source.specimens(rows, count)


def _intensity(
    source: Source, rows: np.ndarray, image: ImageFormat, seen: list[_Summary]
) -> Intensity | None:
    """Fits the contrast stretch of high-bit-depth data; returns None for 8-bit data."""
    settings, curve = source.settings, source.settings.intensity_curve == "asinh"
    if not any(each.border.is_deep for each in seen):
        if curve:
            logger.warning("8-bit data is read as it is, with no --intensity-curve")
        if settings.no_data is not None and image.no_data_8bit is None:
            logger.warning("--no-data marks nothing: 8-bit data has whole values from 0 to 255")
        return None
    # A file's own no-data value always holds for it, and for others only if all files share it.
    declared = {each.border.stack.no_data for each in seen if each.border.is_deep}
    candidates = [settings.no_data, *(declared if len(declared) == 1 else ())]
    no_data = next((x for x in candidates if x is not None and abs(x) < _FLOAT32_LIMIT), None)
    samples: list[tuple[np.ndarray, np.ndarray]] = []
    whites = set()
    for frame in _sample(source, rows):
        fits = frame.values.shape[2] == image.bands if image.bands else frame.stack.colours
        if frame.is_deep and fits:
            values = frame.chosen(image.bands, image.picked)
            # Colours share one range, or their balance would change.
            values = np.hstack(np.dsplit(values, values.shape[2])) if image.colour else values
            samples.append(_pixels_and_peaks(values, no_data, seed=len(samples)))
            whites.add(frame.stack.white)
    if not samples:
        return None
    pixels, peaks = (np.vstack(each).T for each in zip(*samples, strict=True))
    stretches = [_stretch(*x, settings.intensity_range) for x in zip(pixels, peaks, strict=True)]
    blacks, tops, bends = map(_as_float32, np.transpose(stretches))
    intensity = Intensity(blacks, tops, bends if curve else (), no_data)
    # Among 8-bit files, high-bit-depth ones that use their type's range are pictures like those.
    white, top = max(whites), max(intensity.white)
    is_mixed = not all(each.border.is_deep for each in seen)
    if is_mixed and not settings.intensity_range and white / 4 <= top <= white:
        return intensity.between(0, white)
    return intensity


def _background(seen: list[_Summary], image: ImageFormat) -> tuple[float, ...]:
    """Returns each channel's median intensity on the images' borders, or () if it is black."""
    borders = []
    for border in (each.border for each in seen):
        if (image.bands or border.stack.colours) and (image.intensity or not border.is_deep):
            pixels = border.intensities_with_nan(image)[:, 0].astype(float)
            grey = pixels.mean(1, keepdims=True).repeat(image.channels, 1)
            borders.append(pixels if pixels.shape[1] == image.channels else grey)
    if not borders:
        return ()
    medians = median_intensity(np.vstack(borders))
    return tuple(medians.round(2 if image.intensity else 0).tolist()) if medians.any() else ()


def _pixels_and_peaks(
    values: np.ndarray, no_data: float | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns random pixels [P, C] of an image [H, W, C] and its peaks [C], with NaN if missing."""
    values = values.astype(np.float32)
    values[~np.isfinite(values) | (values == np.float32(no_data))] = np.nan
    flat = values.reshape(-1, values.shape[2])
    pixels = flat[np.random.RandomState(seed).randint(len(flat), size=_QUANTILE_PIXELS)]
    # A 2×2 minimum filter removes hot pixels, and keeps small sources.
    for axis in (0, 1):
        if values.shape[axis] > 1:
            values = np.fmin(np.delete(values, 0, axis), np.delete(values, -1, axis))
    return pixels, np.fmax.reduce(values, (0, 1))


def _stretch(pixels: np.ndarray, peaks: np.ndarray, limits: IntensityRange) -> list[float]:
    """Returns one channel's black and white, unless `limits` gives them, and its asinh factor."""
    pixels, peaks = (x[~np.isnan(x)].astype(float) for x in (pixels, peaks))
    if not len(pixels):
        pixels = peaks = np.zeros(1)
    black, middle, white = np.quantile(pixels, [_CLIPPED_FRACTION, 0.5, 1 - _CLIPPED_FRACTION])
    # A few bright pixels may be all that an image has to show.
    white = max(white, np.median(peaks))
    if white <= black:
        white = max(*peaks, pixels.max())
    black, white = limits or (black, white if white > black else black + max(abs(black), 1))
    # The asinh stretch is linear up to about the median, which is the sky's value.
    bend = (white - black) / max(middle - black, (white - black) / _LARGEST_BEND)
    return [black, white, max(bend, 1)]


def _as_float32(values: Sequence[float]) -> tuple[float, ...]:
    """Rounds to float32, in the fewest digits."""
    return tuple(float(str(np.float32(value))) for value in values)
