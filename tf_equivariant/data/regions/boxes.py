"""`Regions`: where a catalog's regions lie. A *box* is x, y, width and height, in whole pixels."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

BOX_HEADINGS = ("x", "y", "width", "height")
# The columns that a table about regions has beside its own. Only masks give an area.
REGION_HEADINGS = ("file", *BOX_HEADINGS, "area")
# Two boxes are the same object from this intersection over union on, as detectors are scored.
SAME_OBJECT = 0.5

Size = tuple[int, int]  # width and height


class Found(NamedTuple):
    """The regions of one frame."""

    size: Size
    numbers: np.ndarray  # [n]: the N of each id. A region that is skipped leaves a gap.
    boxes: np.ndarray  # [n, 4]
    areas: np.ndarray | None = None  # [n], in pixels
    classes: Sequence[str] | None = None  # with "" for none


@dataclasses.dataclass(frozen=True)
class Regions:
    boxes: np.ndarray  # int64 [N, 4]
    areas: np.ndarray | None  # int64 [N]
    sizes: Mapping[str, Size]  # of every frame, unless a table of features came without its list
    empty: tuple[str, ...]  # the frames that hold no region

    def take(self, indices: np.ndarray) -> Self:
        areas = None if self.areas is None else self.areas[indices]
        return dataclasses.replace(self, boxes=self.boxes[indices], areas=areas)

    def columns(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        columns = {"file": frames_of(ids), **dict(zip(BOX_HEADINGS, self.boxes.T, strict=True))}
        return columns if self.areas is None else columns | {"area": self.areas}

    def below(self, folder: str) -> Self:
        """Returns the regions with `folder`, which ends in a slash, before their frames' names."""
        sizes = {folder + name: size for name, size in self.sizes.items()}
        return dataclasses.replace(self, sizes=sizes, empty=tuple(folder + x for x in self.empty))

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns its keys in a feature file."""
        empty = set(self.empty)
        return {
            "boxes": self.boxes,
            **({} if self.areas is None else {"areas": self.areas}),
            "frames": np.array([*self.sizes], str),
            "frame_sizes": np.array([*self.sizes.values()]),
            "frame_is_empty": np.array([name in empty for name in self.sizes], bool),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], count: int) -> Self | None:
        """Reads `arrays`. Another program's file may mean something else by these keys."""
        if "frame_is_empty" not in arrays or np.shape(arrays.get("boxes", ())) != (count, 4):
            return None
        frames = np.asarray(arrays["frames"])
        sizes = zip(frames.tolist(), map(tuple, arrays["frame_sizes"].tolist()), strict=True)
        empty = tuple(frames[arrays["frame_is_empty"]].tolist())
        return cls(arrays["boxes"], arrays.get("areas"), dict(sizes), empty)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        areas = [each.areas for each in parts if each.areas is not None]
        return cls(
            np.concatenate([each.boxes for each in parts]),
            np.concatenate(areas) if len(areas) == len(parts) else None,
            {name: size for each in parts for name, size in each.sizes.items()},
            tuple(dict.fromkeys(name for each in parts for name in each.empty)),
        )


def frames_of(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    """Returns the frame [N] of each region's id."""
    return np.array([name.rpartition("#")[0] for name in ids], object)


def with_margin(box: np.ndarray, margin: float, size: Size) -> np.ndarray:
    """Widens a box on every side by `margin` times its longer side, but not past the frame."""
    extra = round(margin * max(box[2:]))
    start, end = np.maximum(box[:2] - extra, 0), np.minimum(box[:2] + box[2:] + extra, size)
    return np.concatenate([start, end - start])


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of boxes [..., 4], which broadcast together."""
    start = np.maximum(first[..., :2], second[..., :2])
    end = np.minimum(first[..., :2] + first[..., 2:], second[..., :2] + second[..., 2:])
    shared = (end - start).clip(0).prod(-1)
    return shared / (first[..., 2:].prod(-1) + second[..., 2:].prod(-1) - shared).clip(1)
