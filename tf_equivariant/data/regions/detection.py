"""`--objects auto`: separate objects on an even background, by background subtraction.

The background is a smooth surface that is fitted robustly, so uneven light is no object. What
departs from it by several times the noise is found by hysteresis thresholding, and the fragments of
one object are then joined. Objects that touch stay one. Use `label_objects`.
"""

import numpy as np
from scipy import ndimage

from tf_equivariant.data.frames import Frame

# The background is fitted to the medians of about this many blocks along the shorter side.
_BLOCKS = 24
_LEAST_BLOCK = 6  # pixels
# It is a polynomial of this degree, plus the median remainder in a window of this many blocks.
_DEGREE = 4
_WINDOW = 7
# Each round of the fit leaves out the blocks beyond this many deviations, which objects cover.
_OUTLYING = 2.5
_ROUNDS = 8
# A Gaussian blur of this many pixels suppresses the noise, and keeps thin appendages.
_SMOOTHING = 1.0
# An object's pixels lie beyond the first of these, in deviations of the noise, and one beyond both.
_LOW = 4.0
_HIGH = 8.0
# The noise counts as at least this share of the greatest contrast, and in 8-bit data as at least
# this many values, or rounding and JPEG's ringing would be objects in a clean frame.
_LEAST_NOISE = 0.005
_LEAST_8_BIT_NOISE = 0.5
# Fragments are one object if their gap is at most twice this many pixels,
_BRIDGE = 2
# or if one has at most this share of the other's area, and lies within its reach: a share of its
# length, up to some pixels.
_FRAGMENT_SHARE = 0.25
_REACH_SHARE = 0.2
_LONGEST_REACH = 24
# A speck of up to this many pixels is such a fragment anywhere this near the larger one's box.
_SPECK_AREA = 120
_SPECK_REACH = 20
# Fewer pixels are dust, and too few to tell anything by.
_LEAST_AREA = 30
_DEVIATIONS_PER_MAD = 1.4826


def label_objects(frame: Frame) -> np.ndarray:
    """Returns int32 [H, W]: 0 for the background, and each object's number from 1, by rows."""
    from skimage import filters, measure, segmentation

    mask = filters.apply_hysteresis_threshold(contrast_of(frame), _LOW, _HIGH)
    bridged = ndimage.maximum_filter(mask, 2 * _BRIDGE + 1)
    # What an outline encloses belongs to it.
    labels = measure.label(ndimage.binary_fill_holes(bridged))
    labels = _join_fragments(labels * ndimage.binary_fill_holes(mask))
    labels[np.bincount(labels.ravel())[labels] < _LEAST_AREA] = 0
    return segmentation.relabel_sequential(labels)[0].astype(np.int32)


def contrast_of(frame: Frame) -> np.ndarray:
    """Returns how far each pixel [H, W] lies from the background, in deviations of the noise."""
    contrast = np.zeros(frame.values.shape[:2], np.float32)
    for channel in range(frame.values.shape[2]):
        plane = frame.values[..., channel].astype(np.float32)
        known = np.isfinite(plane) & (True if frame.missing is None else ~frame.missing[..., 0])
        if not known.any():
            continue
        plane[~known] = np.median(plane[known])
        residual = np.abs(ndimage.gaussian_filter((plane - _background(plane)) * known, _SMOOTHING))
        floor = max(_LEAST_NOISE * residual.max(), 0 if frame.is_deep else _LEAST_8_BIT_NOISE)
        # Rounding errors of the fit must not become objects in a frame that is constant.
        floor = max(floor, 1e-5 * np.abs(plane).max(), np.finfo(np.float32).tiny)
        noise = max(_robust_deviation(residual[known][::7]), floor)
        np.maximum(contrast, residual / np.float32(noise), out=contrast)
    return contrast


def _robust_deviation(distances: np.ndarray) -> float:
    """Returns the standard deviation of those absolute residuals that are not outlying."""
    deviation = _DEVIATIONS_PER_MAD * np.median(distances)
    for _ in range(3):
        deviation = _DEVIATIONS_PER_MAD * np.median(distances[distances <= 3 * deviation])
    return float(deviation)


def _background(plane: np.ndarray) -> np.ndarray:
    from skimage import transform

    block = max(min(plane.shape) // _BLOCKS, _LEAST_BLOCK)
    rows, columns = (np.array_split(np.arange(n), max(n // block, 1)) for n in plane.shape)
    bands = (plane[each[0] : each[-1] + 1] for each in rows)
    coarse = np.array([[np.median(band[:, x[0] : x[-1] + 1]) for x in columns] for band in bands])
    # The polynomial is separable, so it is evaluated at every pixel by two small products.
    ys, xs = (
        np.polynomial.legendre.legvander(np.linspace(-1, 1, n), min(_DEGREE, (blocks - 1) // 3))
        for n, blocks in zip(plane.shape, coarse.shape, strict=True)
    )
    design = np.kron(
        *([basis[x].mean(0) for x in parts] for basis, parts in ((ys, rows), (xs, columns)))
    )
    remainder = coarse.ravel() - np.median(coarse)
    for _ in range(_ROUNDS):
        limit = _OUTLYING * _DEVIATIONS_PER_MAD * np.median(np.abs(remainder))
        used = np.abs(remainder) <= limit
        weights = np.linalg.lstsq(design[used], coarse.ravel()[used] - np.median(coarse), 1e-3)[0]
        remainder = coarse.ravel() - np.median(coarse) - design @ weights
    surface = (ys @ weights.reshape(ys.shape[1], -1)).astype(np.float32) @ xs.T.astype(np.float32)
    # The limit keeps the middle of a large object from passing for background.
    local = ndimage.median_filter(remainder.reshape(coarse.shape), _WINDOW).clip(
        -2 * limit, 2 * limit
    )
    local = (local + np.median(coarse)).astype(np.float32)
    return surface + transform.resize(local, plane.shape, order=1, mode="edge", anti_aliasing=False)


def _join_fragments(labels: np.ndarray) -> np.ndarray:
    """Gives a small piece the label of a much larger one that is close by."""
    areas = np.bincount(labels.ravel())
    owners, windows = np.arange(len(areas)), ndimage.find_objects(labels)
    for label in np.argsort(-areas[1:], kind="stable") + 1:
        if areas[label] < _LEAST_AREA:
            break
        window = windows[label - 1]
        reach = min(int(_REACH_SHARE * max(x.stop - x.start for x in window)), _LONGEST_REACH)
        around, wider = (
            labels[tuple(slice(max(x.start - gap, 0), x.stop + gap) for x in window)]
            for gap in (reach, _SPECK_REACH)
        )
        near = np.unique(around[ndimage.distance_transform_edt(around != label) <= reach])
        specks = np.unique(wider)
        near = np.union1d(near, specks[areas[specks] <= _SPECK_AREA])
        near = near[(near > 0) & (areas[near] <= _FRAGMENT_SHARE * areas[label])]
        owners[near[owners[near] == near]] = owners[label]
    return owners[labels]
