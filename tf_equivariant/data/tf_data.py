"""Reading a `tf.data.Dataset`, batched or not, whose elements hold images or their paths.

An element is an image, a tuple that starts with an image and a label, or a dictionary with those
keys, as in TFDS. Nothing here imports TensorFlow: a caller that has a dataset has done that.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import free_memory

# Reading stops at this share of the free memory, since the images are copied on their way to disk.
_MEMORY_SHARE = 1 / 3
# What each image costs beside its pixels, in bytes, so that an endless list of paths stops too.
_OVERHEAD_BYTES = 256
_PICTURE_CHANNELS = 4  # a last axis up to this long is channels, as in RGBA


def is_tf_dataset(data: Any) -> bool:
    return "tensorflow" in sys.modules and isinstance(data, sys.modules["tensorflow"].data.Dataset)


def check_finite(dataset: Any) -> None:
    if _is_endless(dataset):
        raise UserError("this tf.data.Dataset never ends; leave out its repeat(), or add take(N)")


def read_whole(dataset: Any) -> tuple[list[Any], list[Any] | None]:
    """Returns every image [H, W, C] or path, and any labels, from one pass over a dataset."""
    check_finite(dataset)
    images, labels = [], []
    limit = room = _MEMORY_SHARE * free_memory()
    for image, label in examples(dataset):
        images.append(image)
        labels.append(label)
        if (room := room - np.asarray(image).nbytes - _OVERHEAD_BYTES) < 0:
            raise UserError(
                f"this tf.data.Dataset holds more than the {limit / 1e9:.1f} GB that fit in "
                "memory, or never ends; give a folder or a TFDS name, which are read from disk"
            )
    if not images:
        raise UserError("this tf.data.Dataset has no images")
    if labels[0] is None:
        return images, None
    # `keras.utils.image_dataset_from_directory` names its classes, in any of three encodings.
    if names := getattr(dataset, "class_names", None):
        numbers = (np.argmax(x) if np.size(x) > 1 else np.ravel(x)[0] for x in labels)
        return images, [names[int(number)] for number in numbers]
    return images, labels


def examples(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each image [H, W, C], or its path, and its label or None."""
    spec = _image_and_label(dataset.element_spec)[0]
    if not hasattr(spec, "shape"):
        raise UserError("each element of a tf.data.Dataset must start with one image, or one batch")
    for element in dataset:
        image, label = _image_and_label(element)
        # A ragged batch becomes an array of images, which may differ in size.
        is_ragged, images = hasattr(image, "row_splits"), image.numpy()
        labels = label.numpy() if hasattr(label, "numpy") else None
        if spec.dtype.name == "string":
            is_batch = np.ndim(images) > 0
        else:
            is_batch = is_ragged or _is_batch(images.shape, spec.shape, labels)
        if not is_batch:
            images, labels = [images], None if labels is None else [labels]
        for row, each in enumerate(images):
            if isinstance(each, bytes):
                each = _as_path(each)
            else:
                each = np.atleast_3d(
                    np.array(each.tolist(), spec.dtype.name) if is_ragged else each
                )
            yield each, None if labels is None else labels[row]


def _image_and_label(element: Any) -> tuple[Any, Any]:
    if isinstance(element, tuple):
        image, label = _image_and_label(element[0])
        return image, element[1] if len(element) > 1 else label
    if not isinstance(element, Mapping):
        return element, None
    if not (key := next((key for key in ("image", "images") if key in element), None)):
        raise UserError(
            f'the dataset\'s elements have no "image", only {", ".join(element)}; '
            "map each to its image"
        )
    return element[key], element.get("label", element.get("labels"))


def _is_batch(shape: tuple[int, ...], declared: Any, labels: np.ndarray | None) -> bool:
    """Tells a batch from one image. With three axes, [N, H, W] and [H, W, C] are both possible."""
    if len(shape) not in (2, 3, 4):
        raise UserError(
            f"the dataset's images must be [H, W, C] or [N, H, W, C], not {list(shape)}"
        )
    if len(shape) != 3:
        return len(shape) == 4
    if labels is not None and np.shape(labels)[:1] != shape[:1]:
        return False
    if shape[2] <= _PICTURE_CHANNELS or labels is not None:
        return shape[2] > _PICTURE_CHANNELS
    # Only a batch's size may vary while the next axis is fixed, and an image is usually square.
    first, second, third = declared if declared.rank else shape
    if (first == second) != (second == third) or (first is None) != (second is None):
        return first != second
    raise UserError(
        f"elements of shape {list(shape)} could be one image or a batch of grey ones; "
        "give batches of [N, H, W, C]"
    )


def _as_path(text: bytes) -> str:
    if b"\0" in text:
        raise UserError("the dataset holds encoded files; map it through tf.io.decode_image")
    return os.fsdecode(text)


def _is_endless(dataset: Any) -> bool:
    """Looks upstream for a `repeat()`, which a `filter` or an `unbatch` hides from `cardinality`.

    TensorFlow has no public way to list a dataset's inputs.
    """
    data = sys.modules["tensorflow"].data
    if (count := int(dataset.cardinality())) != data.UNKNOWN_CARDINALITY:
        return count == data.INFINITE_CARDINALITY
    kind, inputs = type(dataset).__name__, list(map(_is_endless, dataset._inputs()))
    if "Take" in kind or not inputs:
        return False
    # A zip, and a choice between datasets, may end with their shortest input.
    return all(inputs) if "Zip" in kind or "DirectedInterleave" in kind else any(inputs)
