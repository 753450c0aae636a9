"""Chooses a format from the flags and a sample of the images."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import MOST_CHANNELS, DataSettings
from tf_equivariant.data.dataset import Source
from tf_equivariant.data.format import ImageFormat, Intensity, IntensityFit
from tf_equivariant.data.frames import Frame, is_opacity
from tf_equivariant.data.id_matching import file_and_frame
from tf_equivariant.data.io.stack import USUAL_CHANNELS

logger = logging.getLogger(__name__)

_GLANCE, _SAMPLE = 32, 256
# Large images say enough sooner.
_MOST_VALUES = 200_000_000
_LARGEST_DEFAULT = 64
# With --keep-size, this share of the images fit at the one scale.
_KEPT = 0.95
_BORDER_PIXELS = 64


class _Glimpse(NamedTuple):
    """What is kept of one specimen."""

    size: tuple[int, int]
    channels: int
    pages: int  # that could be frames or channels; or 0
    deep: bool
    picture: bool
    could_be_picture: bool
    coloured: bool
    no_data: float | None
    border: Frame  # of some pixels from its edge, as [P, 1, C]


def choose_format(source: Source, rows: np.ndarray) -> ImageFormat:
    """It may set `source.channels`, where the files leave open what their pages are."""
    source.settle_bit_depth()
    settings = source.settings
    seen = [*map(_glimpse, source.specimens(rows, _GLANCE))]
    if pages := _pages_as_channels(seen, source):
        source.channels = pages
        seen = [*map(_glimpse, source.specimens(rows, _GLANCE))]
    bands = _bands(seen, source)
    if bands:
        seen = [each for each in seen if each.channels == bands]
    picked = settings.pick_channels or ()
    channels = len(picked) or bands or settings.channels
    if not channels:
        channels = 3 if any(each.coloured for each in seen) or source.has_colour(rows) else 1
    if settings.colour and channels != 3:
        raise UserError(f"--colour needs three channels, not {channels}; see --pick-channels")
    fit = settings.fit or ("pad" if settings.keep_size else "crop" if settings.centre_crop else "")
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
        excess = np.quantile((sizes / settings.zoom / image.shape[:2]).max(1), _KEPT)
        image = dataclasses.replace(image, scale=round(1 / float(excess), 6))
    image = dataclasses.replace(image, intensity=_intensity(source, rows, image, seen))
    return dataclasses.replace(image, background=_background(seen, image))


def _glimpse(frame: Frame) -> _Glimpse:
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
    pages = stack.count if stack.unsure else 0
    facts = frame.is_deep, bool(picture), bool(stack.colours), frame.has_colour, stack.no_data
    # The stack's functions hold its whole picture.
    border = dataclasses.replace(
        frame,
        values=_edge_pixels(values),
        stack=dataclasses.replace(stack, frame=np.zeros),
        missing=None if frame.missing is None else _edge_pixels(frame.missing),
    )
    return _Glimpse((height, width), channels, pages, *facts, border)


def _edge_pixels(values: np.ndarray) -> np.ndarray:
    """Returns evenly spaced pixels from the edge of [H, W, C], as [P, 1, C]."""
    edge = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    return edge[np.linspace(0, len(edge) - 1, _BORDER_PIXELS).astype(int), None]


def _no_data_8bit(given: float | None, seen: list[_Glimpse]) -> int | None:
    if given is None or given not in range(256) or all(each.deep for each in seen):
        return None
    return int(given)


def _pages_as_channels(seen: list[_Glimpse], source: Source) -> int | None:
    """Many files of the same few pages are images of that many channels, unless a flag says not."""
    settings, counts = source.settings, Counter(each.pages for each in seen)
    pages, files = counts.most_common(1)[0] if counts else (0, 0)
    if not pages or settings.frames or source.channels or 2 * files <= len(seen):
        return None
    if file_and_frame(source.catalog.ids[0])[1] is not None:
        if pages <= USUAL_CHANNELS:
            logger.info(
                "The file's %d pages are read as frames; --channels %d makes them one image.",
                pages,
                pages,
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


def _bands(seen: list[_Glimpse], source: Source) -> int | None:
    """Returns the files' number of channels; or None if they are pictures, grey or colour."""
    settings, asked = source.settings, source.channels
    if not seen:
        return None
    count = Counter(each.channels for each in seen).most_common(1)[0][0]
    if picked := settings.pick_channels:
        if max(picked) >= count:
            raise UserError(f"--pick-channels counts from 0, and the data has {count} channels")
        return count
    pictures = 2 * sum(each.picture for each in seen) > len(seen) and settings.colour is not False
    if asked != count or asked in (1, 3):
        could_be = all(each.could_be_picture for each in seen if each.channels == count)
        if (pictures or count == 1) and asked in (None, 1, 3):
            return None
        if asked in (1, 3) and asked != count and could_be:
            return None
    if asked not in (None, count):
        raise UserError(
            f"--channels {asked} does not fit data of {count} channel{'s' * (count > 1)}; "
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
    if (kept == kept[0]).all() and kept.max() <= _LARGEST_DEFAULT:
        height, width = kept[0].tolist()
    else:
        usual = (
            np.quantile(kept.max(1), _KEPT if settings.keep_size else 0.5)
            if pad
            else np.median(kept)
        )
        height = width = int(min(usual, _LARGEST_DEFAULT))
    return max(height, 4), max(width, 4)


def _sample(source: Source, rows: np.ndarray) -> Iterator[Frame]:
    first = next(source.specimens(rows, 1), None)
    count = (
        int(np.clip(_MOST_VALUES // first.values.size, _GLANCE // 2, _SAMPLE)) if first else _SAMPLE
    )
    return source.specimens(rows, count)


def _intensity(
    source: Source, rows: np.ndarray, image: ImageFormat, seen: list[_Glimpse]
) -> Intensity | None:
    settings, curve = source.settings, source.settings.intensity_curve == "asinh"
    if not any(each.deep for each in seen):
        if curve:
            logger.warning("8-bit data is read as it is, with no --intensity-curve")
        if settings.no_data is not None and image.no_data_8bit is None:
            logger.warning("--no-data marks nothing: 8-bit data has whole values from 0 to 255")
        return None
    # A file's own mark always holds for that file. It holds for others only if all files share it.
    declared = {each.no_data for each in seen if each.deep}
    marks = [settings.no_data, *(declared if len(declared) == 1 else ())]
    no_data = next((mark for mark in marks if mark is not None and abs(mark) < 3.41e38), None)
    fit, whites = IntensityFit(no_data), set()
    for frame in _sample(source, rows):
        if frame.is_deep and (
            frame.values.shape[2] == image.bands or (not image.bands and frame.stack.colours)
        ):
            values = frame.chosen(image.bands, image.picked)
            # Colours share one range, or their balance would change.
            fit.add(np.hstack(np.dsplit(values, values.shape[2])) if image.colour else values)
            whites.add(frame.stack.white)
    if not fit.pixels:
        return None
    intensity = fit.intensity(settings.intensity_range, curve)
    # Beside 8-bit files, deep ones that use their type's range are pictures like those.
    white, top = max(whites), max(intensity.white)
    if (
        not settings.intensity_range
        and not all(each.deep for each in seen)
        and white / 4 <= top <= white
    ):
        return intensity.between(0, white)
    return intensity


def _background(seen: list[_Glimpse], image: ImageFormat) -> tuple[float, ...]:
    """Returns the median level of the images' edges, in each channel."""
    edges = []
    for each in seen:
        if (image.bands or each.could_be_picture) and (image.intensity or not each.deep):
            levels = each.border.known_levels(image)[:, 0].astype(float)
            grey = levels.mean(1, keepdims=True).repeat(image.channels, 1)
            edges.append(levels if levels.shape[1] == image.channels else grey)
    if not edges:
        return ()
    medians = np.ma.median(np.ma.masked_invalid(np.vstack(edges)), 0).filled(0)
    return tuple(medians.round(2 if image.intensity else 0).tolist()) if medians.any() else ()


def like(settings: DataSettings, image: ImageFormat) -> DataSettings:
    """Fills what the flags leave open from another run's format."""
    fit: Any = "crop" if image.centre_crop else "pad" if image.pad else None
    return dataclasses.replace(
        settings,
        image_size=settings.image_size or image.shape[:2],
        channels=settings.channels or (None if image.bands else image.channels),
        pick_channels=settings.pick_channels or image.picked or None,
        intensity_range=settings.intensity_range or image.intensity_range,
        fit=settings.fit or (None if settings.centre_crop or settings.keep_size else fit),
        zoom=image.zoom if settings.zoom == 1 else settings.zoom,
    )


def calibrated_like(own: ImageFormat, other: ImageFormat, settings: DataSettings) -> ImageFormat:
    """Keeps another run's range and scale where they apply: its weights were learned on them."""
    same = (own.bands, own.picked) == (other.bands, other.picked)
    asked = settings.intensity_range or settings.intensity_curve or settings.no_data is not None
    if own.intensity and other.intensity and same and not asked:
        own = dataclasses.replace(own, intensity=other.intensity, background=other.background)
    if own.pad and other.scale and (own.shape, own.zoom) == (other.shape, other.zoom):
        own = dataclasses.replace(own, scale=other.scale)
    return own
