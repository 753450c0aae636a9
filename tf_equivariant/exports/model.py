"""`load` and `Model`: inference with an export, in a folder or behind TF Serving, on NumPy arrays.

A local export runs in a session, as it does in TF Serving. `tf.saved_model.load` would rebuild
every function in Python, which takes seconds, whereas a session prepares only what is called.
"""

import inspect
import itertools
import math
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.description import PATCH_NOVELTY, PREPARED
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hardware import slow_on_one_image
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.data.arrays import in_model_units
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.frames import array_frame
from tf_equivariant.data.images import conform, read_intensities, with_channels
from tf_equivariant.data.in_memory import Images, listed_paths
from tf_equivariant.data.tf_data import check_finite, examples, is_tf_dataset
from tf_equivariant.exports.manifest import Manifest, find_version, read_manifest

Arrays = dict[str, np.ndarray]
Call = Callable[[str, Arrays], Arrays]  # runs a signature, by its name, on one batch


class Model:
    """A trained model, as `load` returns it.

    Its methods take images [N, H, W, C] or [N, H, W] of any size, a list of images or of files, or
    a finite `tf.data.Dataset`, and batch them for you. Images are uint8, grey or RGB; a model of
    high-bit-depth data also takes the files' own values. `manifest.description` says what the
    model can do, and `location` is the folder of its version, unless it is served.

    Example:
        >>> import numpy as np
        >>> model = load("exported_models/aetv2")
        >>> images = np.zeros((2, 32, 32, 3), np.uint8)
        >>> model.decode_transformation(images, images)["matrix"].shape
        (2, 3, 3)
    """

    def __init__(self, manifest: Manifest, call: Call, location: Path | None = None) -> None:
        self.manifest = manifest
        self.location = location
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the export's files, so that the pickle outlives their folder."""
        if self.location is None:
            raise pickle.PicklingError("a served model cannot be pickled; keep its URL instead")
        files = (path for path in self.location.rglob("*") if path.is_file())
        return _unpack, ({f.relative_to(self.location).as_posix(): f.read_bytes() for f in files},)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A model is immutable.

    def encode(self, images: Images) -> np.ndarray:
        """Returns float32 features [N, D]."""
        return np.concatenate(list(map(self.encode_prepared, self._prepared_batches(images))))

    def feature_maps(self, images: Images) -> Arrays:
        """Returns each named layer's activations [N, ...]. AEAE's include "content" and "pose"."""
        return self.run_prepared("feature_maps", images=self.prepare(images))

    def decode_transformation(self, source: Images, target: Images) -> Arrays:
        """Returns "matrix" [N, 3, 3], from source to target pixels.

        AEAE adds "parameters" [N, 5]. An aligner and AETv2's default add "confidence" [N], and the
        latter "unrefined", the network's own matrix. The sources must have one size, and so must
        the targets.
        """
        source, target = self._unresized(source), self._unresized(target)
        return self.run("decode_transformation", source=source, target=target)

    def transform(self, images: Images, parameters: np.ndarray | Sequence[float]) -> np.ndarray:
        """Returns AEAE's uint8 reconstructions, transformed by `parameters` [N, 5] or [5]."""
        images, parameters = self._unresized(images), np.asarray(parameters, np.float32)
        if parameters.shape not in ((5,), (len(images), 5)):
            raise UserError(
                f"parameters must be [{len(images)}, 5] or [5], not {list(parameters.shape)}"
            )
        parameters = np.broadcast_to(parameters, (len(images), 5))
        return self.run("transform", images=images, parameters=parameters)["images"]

    def patch_novelty(self, frames: Images) -> list[np.ndarray]:
        """Returns a map [rows, columns] for each frame, in which outliers are above 1.

        The model must be one of tiles. A map's cells divide its frame evenly.
        """
        patches, channels = self.manifest.description.patches, self.manifest.image.channels
        maps = []
        for frame in itertools.chain.from_iterable(self._batches(frames)):
            side = max(frame.shape[:2])
            if patches and side > (longest := patches.tile * patches.across):
                raise UserError(
                    f"a frame may have {longest} pixels a side, and one has {side}; cut it up, or "
                    "let `embed` score its tiles"
                )
            found = self.run(PATCH_NOVELTY, frames=with_channels(frame, channels)[None])
            maps.append(found["novelty"][0])
        return maps

    def run(self, signature: str, **inputs: np.ndarray) -> Arrays:
        """Calls any signature of the export, in batches."""
        if not (known := self.manifest.description.signatures.get(signature)):
            raise UserError(
                f"this {self.manifest.method} model has no {signature!r}; "
                f"it has {', '.join(self.manifest.signatures)}"
            )
        if inputs.keys() != known.inputs.keys():
            raise UserError(f"{signature} takes {', '.join(known.inputs)}; got {', '.join(inputs)}")
        inputs = {name: _typed(name, inputs[name], kind) for name, kind in known.inputs.items()}
        counts = {name: len(values) for name, values in inputs.items()}
        count, size = max(counts.values()), self.manifest.image.batch_size
        if min(counts.values()) != count or not count:
            raise UserError(f"the inputs need the same number of rows, at least one; got {counts}")
        batches = (slice(start, start + size) for start in range(0, count, size))
        parts = [self._call(signature, {k: v[rows] for k, v in inputs.items()}) for rows in batches]
        return concatenated(parts)

    def prepare(self, images: Images) -> np.ndarray:
        """Returns the images as the network sees them: in 0–255, and of the model's shape."""
        return np.concatenate(list(self._prepared_batches(images)))

    def encode_prepared(self, images: np.ndarray) -> np.ndarray:
        """Returns the features of images that `prepare` returned."""
        return self.run_prepared("serving_default", images=images)["features"]

    def run_prepared(self, signature: str, images: np.ndarray, **others: np.ndarray) -> Arrays:
        """Calls a signature on images that `prepare` returned."""
        if PREPARED + signature in self.manifest.signatures:
            signature, images = PREPARED + signature, images.astype(np.float32, copy=False)
        return self.run(signature, images=images, **others)

    def _prepared_batches(self, images: Images) -> Iterator[np.ndarray]:
        """Yields batches of the size that `run` uses, so that memory does not grow with the set."""
        image_format = self.manifest.image
        rows = (row for batch in self._batches(images) for row in conform(batch, image_format))
        while batch := list(itertools.islice(rows, image_format.batch_size)):
            yield np.stack(batch)

    def _unresized(self, images: Images) -> np.ndarray:
        batches = list(self._batches(images))
        sizes = {batch.shape[1:3] for batch in batches}
        if len(sizes) > 1:
            raise UserError(f"these images must have one size; got {sorted(sizes)}")
        height, width = sizes.pop()
        image_format = ImageFormat(height, width, self.manifest.image.channels)
        return np.concatenate([conform(b.round().astype(np.uint8), image_format) for b in batches])

    def _batches(self, images: Images) -> Iterator[np.ndarray]:
        image_format = self.manifest.image
        if is_tf_dataset(images):
            yield from _dataset_batches(images, image_format)
            return
        if (
            isinstance(images, str | Mapping)
            or not isinstance(images, Collection)
            or not len(images)
        ):
            raise UserError("give a batch or a list that has at least one image")
        if not isinstance(images, list | tuple) and not listed_paths(images):
            images = _checked(np.asarray(images), image_format)
            for batch in np.array_split(images, math.ceil(len(images) / image_format.batch_size)):
                yield _intensities(batch, image_format)
            return
        for image in images:
            if isinstance(image, str | os.PathLike):
                yield read_intensities(image, image_format)[None]
            else:
                yield _intensities(_checked(np.atleast_3d(image)[None], image_format), image_format)


def load(location: PathLike, timeout: float = 60.0) -> Model:
    """Opens a trained model.

    Args:
        location: An export folder (its newest version) or one version; or a TF Serving endpoint,
            as `http://HOST:8501/v1/models/NAME` or `grpc://HOST:8500/v1/models/NAME`, with
            `/versions/N` or `/labels/NAME` if you do not want the newest.
        timeout: Seconds that an endpoint may take over one request.

    Example:
        >>> features = load("exported_models/aetv2").encode(["photos/bar/bar00.png"])
        >>> len(features), features.dtype.name
        (1, 'float32')
    """
    model = loaded(location, timeout)
    if isinstance(model._call, LocalExport):
        model._call.open()
    return model


def loaded(model: Model | PathLike, timeout: float = 60.0) -> Model:
    """Does what `load` does, but defers TensorFlow to the first call, so mistakes fail sooner."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str) and "://" in model:
        from tf_equivariant.exports.serving import connect

        return Model(*connect(model, timeout))
    version = find_version(as_path(model, "the model"))
    manifest = read_manifest(version)
    return Model(manifest, LocalExport(version, manifest), version)


def in_batches(activity: str, dataset: Dataset, run: Callable[[slice], Arrays]) -> Arrays:
    """Calls `run` on each batch of the data set's rows, with a progress bar named `activity`."""
    size = dataset.format.batch_size
    starts = progress.bar(activity, range(0, len(dataset), size))
    return concatenated([run(slice(start, start + size)) for start in starts])


def concatenated(batches: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([each[name] for each in batches]) for name in sorted(batches[0])}


class LocalExport:
    """Calls a version's signatures. Nothing is read, and no TensorFlow imported, until `open`."""

    def __init__(self, version: Path, manifest: Manifest, bfloat16: bool = False) -> None:
        self._version, self._manifest, self._bfloat16 = version.resolve(), manifest, bfloat16
        self._lock = threading.Lock()
        self._signatures: dict[str, Any] = {}
        self._duplicates_lone_image = False

    def open(self) -> None:
        with self._lock:
            if not self._signatures:
                self._open()

    @progress.doing("opening the model")
    def _open(self) -> None:
        import tensorflow as tf

        # The session takes the process's threads and devices, which have no public accessor.
        config = tf.__internal__.eager_context.get_config()
        if self._bfloat16:
            rewrites = config.graph_options.rewrite_options
            rewrites.auto_mixed_precision_onednn_bfloat16 = rewrites.ON
        session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        weakref.finalize(self, session.close)
        try:
            with session.graph.as_default():
                # Unwrapping drops a deprecation warning, which tells users to call another loader.
                load = inspect.unwrap(tf.compat.v1.saved_model.load)
                stored = load(session, ["serve"], str(self._version))
        except Exception as error:  # Files, protocol buffers and kernels each have their own type.
            raise UserError(
                f"the export {self._version} is damaged; copy or export it again"
            ) from error
        variables = (node for node in stored.graph_def.node if node.op == "VarHandleOp")
        has_convolutions = any(len(node.attr["shape"].shape.dim) == 4 for node in variables)
        # An aligner takes its pairs one at a time anyway.
        aligner = self._manifest.description.decodes == "registration"
        # Some processors convolve two images far faster than one.
        self._duplicates_lone_image = has_convolutions and not aligner and slow_on_one_image()
        self._session, self._signatures = session, dict(stored.signature_def)

    def __call__(self, signature: str, inputs: Arrays) -> Arrays:
        self.open()
        count = len(next(iter(inputs.values())))
        if self._duplicates_lone_image and count == 1:
            inputs = {name: rows.repeat(2, 0) for name, rows in inputs.items()}
        outputs = _run(self._session, self._signatures[signature], inputs)
        return {name: rows[:count] for name, rows in outputs.items()}


def _run(session: Any, signature: Any, inputs: Arrays) -> Arrays:
    """Runs a `SignatureDef`, which gives the graph's name for each input and output."""
    fetches = {key: tensor.name for key, tensor in signature.outputs.items()}
    return session.run(fetches, {signature.inputs[key].name: rows for key, rows in inputs.items()})


def _typed(name: str, values: Any, kind: str) -> np.ndarray:
    array = np.asarray(values, object if kind == "string" else None)
    if kind == "string" and all(isinstance(each, bytes | str) for each in array.flat):
        return np.atleast_1d(array)
    casting: Any = "same_kind" if kind.startswith("float") else "safe"
    if kind == "string" or not np.can_cast(array.dtype, kind, casting) or not array.ndim:
        raise UserError(f"{name} must be a batch of {kind}, not {array.dtype} {list(array.shape)}")
    return array.astype(kind, copy=False)


def _checked(images: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    given = f"{images.dtype} {list(images.shape)}"
    channels = [image_format.bands] if image_format.bands else [1, 3]
    # One image [H, W, C] would otherwise pass for H grey images of width C.
    if images.ndim == 3 and (images.shape[-1] > 4 or images.shape[1:] == image_format.shape[:2]):
        images = images[..., None]
    typed = images.dtype == np.uint8 or (image_format.intensity and images.dtype.kind in "iuf")
    if not typed or images.ndim != 4 or images.shape[-1] not in channels or not images.size:
        kind = "numbers" if image_format.intensity else "uint8"
        wanted = f"{kind} [N, H, W, {' or '.join(map(str, channels))}]"
        raise UserError(f"images must be {wanted}, not {given}; one image is [image]")
    return images


def _dataset_batches(dataset: Any, image_format: ImageFormat) -> Iterator[np.ndarray]:
    """Yields the intensities of each image of a `tf.data.Dataset`, as a batch of one."""
    check_finite(dataset)
    image = None
    for image, _ in examples(dataset):
        if isinstance(image, str):
            yield read_intensities(image, image_format)[None]
        else:
            # Keras's own loaders give floats, in 0–255.
            values = in_model_units(image[None], image_format)
            yield _intensities(_checked(values, image_format), image_format)
    if image is None:
        raise UserError("this tf.data.Dataset has no images")


def _intensities(images: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    # The mapping to 0–255 is the same for every image, so the batch is treated as one tall frame.
    frame = array_frame(images.reshape(-1, *images.shape[2:]))
    return frame.intensities(image_format).reshape(*images.shape[:3], -1)


def _unpack(files: dict[str, bytes]) -> Model:
    """Returns a pickled model. Stored pickles name this function, so it must not move."""
    folder = Path(tempfile.mkdtemp())
    for name, content in files.items():
        (path := folder / "1" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    weakref.finalize(model := load(folder), shutil.rmtree, folder, ignore_errors=True)
    return model
