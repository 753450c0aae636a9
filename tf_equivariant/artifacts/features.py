"""Feature files: plain `.npz` archives that NumPy opens with no pickles."""

import dataclasses
import itertools
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tf_equivariant.data.dataset import Catalog, Dataset, ImageFormat
from tf_equivariant.data.labels import encode_labels, label_column
from tf_equivariant.errors import UserError
from tf_equivariant.settings import DataSettings
from tf_equivariant.storage import FORMAT_VERSIONS, check_version, read_arrays, staged

PathLike = str | os.PathLike[str]
_CHUNK = 10_000


@dataclasses.dataclass(frozen=True)
class Features:
    """A feature file's content. Files that other programs made lack the last three."""

    values: np.ndarray  # float32 [N, D]
    catalog: Catalog
    fingerprint: str | None = None
    data: DataSettings | None = None  # where the images were
    image: ImageFormat | None = None

    def require_fingerprint(self, fingerprint: str | None, other: str) -> None:
        if self.fingerprint != fingerprint:
            raise UserError(
                f"these features (fingerprint {self.fingerprint}) are not from the same model as "
                f"{other} (fingerprint {fingerprint}); embed the images again with that model"
            )


def write_features(
    path: Path,
    batches: Iterable[np.ndarray],
    dataset: Dataset,
    fingerprint: str,
    data: DataSettings,
) -> None:
    """Writes a data set's features, given as batches [n, D], without holding them all."""
    catalog = dataset.catalog
    columns = {
        "ids": catalog.ids,
        "labels": catalog.labels,
        "splits": catalog.splits,
        "class_names": np.array(catalog.class_names, object) if catalog.class_names else None,
    }
    # Absolute, so that reports find the pictures from any working folder.
    places = {"data": data.data, "data_dir": data.data_dir}
    places = {k: str(Path(v).resolve()) if v and Path(v).exists() else v for k, v in places.items()}
    source = {"data": {**places, "split": data.split}, "image": dataclasses.asdict(dataset.format)}
    facts = {
        "format_version": FORMAT_VERSIONS["feature file"],
        "fingerprint": fingerprint,
        "source": json.dumps(source),
    }
    with staged(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        _write(archive, "features", len(dataset), batches)
        for name, column in columns.items():
            if column is not None:
                _write(archive, name, len(column), _chunks(column))
        for name, fact in facts.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, np.array(fact))


def read_features(features: Features | PathLike) -> Features:
    """Opens a feature file. Only the key `features` is required."""
    if isinstance(features, Features):
        return features
    path = Path(features)
    arrays = read_arrays(path)
    check_version("feature file", int(arrays.get("format_version", 1)), path)
    values = arrays.get("features", np.zeros(0))
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise UserError(f"{path} has no 'features' of shape [N, D]; make it with `embed`")
    values = values.astype(np.float32, copy=False)
    # The extremes show any NaN or infinity, with no copy of a large file.
    if not np.isfinite([values.min(), values.max()]).all():
        rows = np.flatnonzero(~np.isfinite(values).all(1))
        raise UserError(
            f"{path} has NaN or infinite features in {len(rows)} rows, from row {rows[0]}; "
            "drop those rows or embed again"
        )
    count = len(values)
    for name in {"ids", "splits"} & arrays.keys():
        if arrays[name].shape != (count,):
            raise UserError(f"{path} has {count} rows, but {name} of shape {arrays[name].shape}")

    labels, names = encode_labels(
        label_column(arrays["labels"], count) if "labels" in arrays else []
    )
    catalog = Catalog(
        arrays.get("ids", np.arange(count)).astype(str).astype(object),
        labels,
        names or tuple(arrays.get("class_names", np.zeros(0)).tolist()),
        arrays["splits"].astype(str) if "splits" in arrays else None,
    )
    fingerprint = str(arrays["fingerprint"]) if "fingerprint" in arrays else None
    if "source" not in arrays:
        return Features(values, catalog, fingerprint)
    source = json.loads(str(arrays["source"]))
    data, image = DataSettings(**source["data"]), ImageFormat.from_json(source["image"])
    return Features(values, catalog, fingerprint, data, image)


def _chunks(column: np.ndarray) -> Iterator[np.ndarray]:
    dtype = f"U{max(map(len, column))}" if column.dtype == object else column.dtype
    return (column[start : start + _CHUNK].astype(dtype) for start in range(0, len(column), _CHUNK))


def _write(archive: zipfile.ZipFile, name: str, count: int, chunks: Iterable[np.ndarray]) -> None:
    first = next(chunks := iter(chunks))
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in itertools.chain([first], chunks):
            file.write(chunk.tobytes())
