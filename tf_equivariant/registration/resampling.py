"""Resampling in NumPy: cubic B-spline warps, and Gaussian pyramids.

`warp_image` makes the images that users get, in their own type and units. Motion is estimated on a
`Pyramid`, from which `sample` interpolates without a prefilter. "Planes" are channels first,
[C, H, W], and a matrix called `inverse` maps the result's pixels to the source's.
"""

import math

import numpy as np
from scipy import ndimage

from tf_equivariant.registration.motions import Size, centre, rotation_and_zoom, similarity

# Pixels that are sampled at once, so that their weights stay in the processor's cache.
_PIXELS_AT_ONCE = 16_384
# Beyond this many of the image's pixels to one of the result's, detail would alias.
_MAX_STRIDE = 1.25
# A result is missing if missing pixels weigh more than this in it. A pixel weighs 1/9 in its
# neighbour, which a shift by whole pixels must leave as it is.
_MAX_MISSING_WEIGHT = 0.12
# An image with a shorter side, in pixels, has too few gradients to be registered.
LEAST_SIDE = 8
# The smallest mean side of a pyramid's level, in pixels. A smaller one shows only blurs.
_COARSEST_SIDE = 24


def warp_image(
    image: np.ndarray, matrix: np.ndarray, size: Size, no_data: float | None = None
) -> np.ndarray:
    """Warps an image [H, W, C] of any type by a pixel matrix, into a frame of `size`.

    What lies beyond the image is `no_data`, or 0. A pixel of that value, or one that is not finite,
    spoils only its neighbours.
    """
    inverse = np.linalg.inv(matrix)
    if no_data is not None and image.dtype.kind in "iu":
        # A mark that the type cannot hold, such as -9999 at 8 bits, marks nothing.
        limits = np.iinfo(image.dtype)
        no_data = no_data if limits.min <= no_data <= limits.max else None
    planes = _float_planes(image)
    if no_data is not None:
        planes[planes == planes.dtype.type(no_data)] = np.nan
    missing = _fill_missing(planes)
    if (step := rotation_and_zoom(inverse, centre(size))[1]) > _MAX_STRIDE:
        planes = ndimage.gaussian_filter(planes, np.sqrt(step**2 - 1) / 2, axes=(1, 2))
    if _is_shift(inverse) and np.allclose(inverse, inverse.round(), rtol=0, atol=1e-9):
        # The spline would give these same values, but for its rounding.
        values = _window(planes, round(inverse[1, 2]), round(inverse[0, 2]), size)
    else:
        for axis in 1, 2:
            ndimage.spline_filter1d(planes, 3, axis, planes, mode="mirror")
        values = sample(planes, inverse, size)
    moved = _in_type(values, image.dtype, no_data)
    if missing is not None:
        spoilt = sample(missing.astype(np.float32), inverse, size) > _MAX_MISSING_WEIGHT
        moved[spoilt] = np.nan if no_data is None else no_data
    moved[:, ~covered(image.shape, inverse, size, -0.5)] = no_data or 0
    return np.moveaxis(moved, 0, -1)


def _float_planes(image: np.ndarray) -> np.ndarray:
    planes = np.moveaxis(np.atleast_3d(image), -1, 0)
    return planes.astype(np.result_type(image.dtype, np.float32), order="C")


def _in_type(values: np.ndarray, dtype: np.dtype, no_data: float | None) -> np.ndarray:
    """Rounds values to a type, and avoids `no_data`, which a spline's ringing can hit."""
    if dtype.kind == "f":
        result = values.astype(dtype)
        if no_data is not None:
            hit = result == dtype.type(no_data)
            result[hit] = np.nextafter(result[hit], dtype.type(1 if no_data <= 0 else 0))
        return result
    limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
    rounded = values.round().clip(limits.min, limits.max)
    result = rounded.astype(dtype)
    if no_data is not None and (hit := rounded == no_data).any():
        upward = (no_data == limits.min) | ((values[hit] > no_data) & (no_data != limits.max))
        result[hit] = np.where(upward, no_data + 1, no_data - 1)
    return result


def _fill_missing(planes: np.ndarray) -> np.ndarray | None:
    """Fills non-finite values in place with the nearest finite ones; returns their mask if any."""
    missing = ~np.isfinite(planes)
    if not missing.any():
        return None
    for plane, holes in zip(planes, missing, strict=True):
        nearest = ndimage.distance_transform_edt(holes, return_distances=False, return_indices=True)
        plane[:] = 0 if holes.all() else plane[tuple(nearest)]
    return missing


def sample(planes: np.ndarray, inverse: np.ndarray, size: Size) -> np.ndarray:
    """Evaluates the cubic B-spline whose coefficients are floats [C, H, W], mirrored at the edges.

    It is `ndimage.map_coordinates(order=3, prefilter=False)`, but several times as fast: the
    channels share their weights, and a shift needs only one set of them. Given plain pixels in
    place of coefficients, it blurs them by 0.58 px.
    """
    height, width = size[:2]
    if _is_shift(inverse):
        (left, top), parts = np.divmod(inverse[:2, 2], 1)
        across, down = np.array(_weights(parts), planes.dtype).T
        window = _window(planes, int(top) - 1, int(left) - 1, (height + 3, width + 3))
        rows = _weighted([window[:, k : k + height] for k in range(4)], down)
        return _weighted([rows[:, :, k : k + width] for k in range(4)], across)

    padded = _window(planes, -2, -2, np.add(planes.shape[1:], 5))
    flat, stride = padded.reshape(len(planes), -1), padded.shape[2]
    result = np.empty((len(planes), height, width), planes.dtype)
    for top in range(0, height, count := max(_PIXELS_AT_ONCE // width, 1)):
        x, y = _source_points(inverse, np.arange(top, min(top + count, height)), np.arange(width))
        x, y = x.clip(-1, planes.shape[2]) + 1, y.clip(-1, planes.shape[1]) + 1
        column, row = x.astype(np.intp), y.astype(np.intp)
        across, down = (_weights(t.astype(planes.dtype)) for t in (x - column, y - row))
        first = row * stride + column
        for plane, out in zip(flat, result, strict=True):
            lines = [
                _weighted([plane[j * stride + i :].take(first) for i in range(4)], across)
                for j in range(4)
            ]
            out[top : top + count] = _weighted(lines, down)
    return result


def covered(source: Size, inverse: np.ndarray, size: Size, margin: float) -> np.ndarray:
    """Returns a mask of the result's pixels that lie `margin` pixels or more inside the source."""
    first, last = covered_columns(source, inverse, size, margin)
    columns = np.arange(size[1], dtype=np.int32)
    return (columns >= first[:, None]) & (columns <= last[:, None])


def covered_columns(
    source: Size, inverse: np.ndarray, size: Size, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first and the last column [height] of each row that is `covered`."""
    # A homography and its negative are one map, but only one has the picture in front.
    x, y, depth = inverse if np.linalg.det(inverse) > 0 else -inverse
    right, bottom = source[1] - 1 - margin, source[0] - 1 - margin
    sides = np.array(
        [x - margin * depth, y - margin * depth, right * depth - x, bottom * depth - y]
    )
    slopes = np.where(np.abs(sides[:, :1]) > 1e-12, sides[:, :1], 1e-12)
    crossings = -(sides[:, 1:2] * np.arange(size[0]) + sides[:, 2:] + 1e-6) / slopes
    first = np.where(slopes > 0, crossings, 0).max(0).clip(0, size[1])
    last = np.where(slopes < 0, crossings, size[1]).min(0).clip(-1, size[1] - 1)
    return np.ceil(first).astype(np.int32), np.floor(last).astype(np.int32)


def _is_shift(matrix: np.ndarray) -> bool:
    return bool(max(np.abs(matrix[:, :2] - np.eye(3, 2)).max(), abs(matrix[2, 2] - 1)) < 1e-12)


def _source_points(
    inverse: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, ...]:
    x, y, depth = (a * columns + (b * rows + c)[:, None] for a, b, c in inverse)
    depth[depth == 0] = 1e-12
    return x / depth, y / depth


def _window(planes: np.ndarray, top: int, left: int, size: Size | np.ndarray) -> np.ndarray:
    """Crops planes to a window, and mirrors them where it reaches beyond their edges."""
    for axis, start in (1, top), (2, left):
        last = planes.shape[axis] - 1
        places = np.arange(start, start + size[axis - 1]) % max(2 * last, 1)
        planes = planes.take(np.minimum(places, 2 * last - places), axis)
    return planes


def _weights(part: np.ndarray) -> list[np.ndarray]:
    """Returns the B-spline weights of four pixels, at a point `part` beyond the second."""
    rest = 1 - part
    first, last = rest * rest * rest / 6, part * part * part / 6
    return [first, rest - 2 * first + last, part - 2 * last + first, last]


def _weighted(terms: list[np.ndarray], weights: np.ndarray | list[np.ndarray]) -> np.ndarray:
    total = terms[0] * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total += term * weight
    return total


def standardised(image: np.ndarray) -> np.ndarray:
    """Returns [H, W] or [H, W, C] as float32 planes, each with a mean of 0 and a variance of 1."""
    planes = _float_planes(image)
    if image.dtype.kind == "f":
        _fill_missing(planes)
    # A flat channel's mean is not exact, and its rounding error would be scaled up.
    planes -= planes[:, :1, :1].copy()
    planes /= np.abs(planes).max((1, 2), keepdims=True) + np.finfo(planes.dtype).tiny
    planes -= planes.mean((1, 2), keepdims=True)
    planes /= np.sqrt(np.square(planes).mean((1, 2), keepdims=True)) + 1e-12
    return planes.astype(np.float32, copy=False)


class Pyramid:
    """The Gaussian pyramid of a `standardised` image. Level k is [C, H / 2ᵏ, W / 2ᵏ]."""

    def __init__(self, image: np.ndarray) -> None:
        self.size = image.shape[:2]
        self.levels = levels_of(standardised(image))

    def side(self, level: int) -> float:
        """Returns the side of a square of that level's area."""
        return math.sqrt(self.levels[level][0].size)

    def level_within(self, side: float) -> int:
        """Returns the finest level with at most that side, or else the coarsest."""
        last = len(self.levels) - 1
        return next((level for level in range(last) if self.side(level) <= side), last)

    def nearest(self, step: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the level for samples `step` pixels apart, and the matrix from pixels to it."""
        level = min(round(math.log2(max(step, 1))), len(self.levels) - 1)
        return self.levels[level], to_level(level)

    def view(self, matrix: np.ndarray, size: Size, margin: float) -> tuple[np.ndarray, np.ndarray]:
        """Warps the image into planes of `size`; also returns the mask of what it `covered`."""
        inverse = np.linalg.inv(matrix)
        planes, to_planes = self.nearest(rotation_and_zoom(inverse, centre(size))[1])
        inverse = to_planes @ inverse
        return sample(planes, inverse, size), covered(planes.shape[1:], inverse, size, margin)


def levels_of(planes: np.ndarray) -> list[np.ndarray]:
    """Returns the levels of a Gaussian pyramid, of which the first is `planes` itself."""
    levels = [planes]
    while planes[0].size >= (2 * _COARSEST_SIDE) ** 2 and min(planes.shape[1:]) >= 2 * LEAST_SIDE:
        planes = np.ascontiguousarray(_halved(_halved(planes).swapaxes(1, 2)).swapaxes(1, 2))
        levels.append(planes)
    return levels


def to_level(level: int) -> np.ndarray:
    """Returns the matrix from an image's pixels to those of a level."""
    return similarity(np.full(2, (0.5**level - 1) / 2), zoom=0.5**level)


def _halved(planes: np.ndarray) -> np.ndarray:
    """Halves the second axis with the binomial filter [1, 3, 3, 1] / 8."""
    even, odd = planes[:, :-1:2], planes[:, 1::2]
    total = 3 * (even + odd)
    total[:, 1:] += odd[:, :-1]
    total[:, :-1] += even[:, 1:]
    total[:, 0] += even[:, 0]
    total[:, -1] += odd[:, -1]
    total /= 8
    return total
