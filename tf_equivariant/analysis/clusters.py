"""The `cluster` and `assign` jobs."""

from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.analysis.partition import Partition, Placement, find_partition
from tf_equivariant.analysis.report import render_report
from tf_equivariant.artifacts.features import Features, read_features
from tf_equivariant.errors import UserError, check_seed
from tf_equivariant.paths import Guard, PathLike, as_path
from tf_equivariant.storage import staged, write_csv

# How the files of an earlier clustering start.
_MARKS = {
    "clusters.npz": rb"\APK.{28}mean\.npy",
    "clusters.csv": rb"\A(\xef\xbb\xbf)?id,cluster,confidence,outlier\r?\n",
    "report.html": rb"Content-Security-Policy.*<title>\d+ clusters</title>",
}


def cluster(
    features: Features | PathLike,
    out: PathLike,
    clusters: int | str = "auto",
    *,
    method: str | None = None,
    data: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Groups images. Writes `clusters.csv`, `report.html` and `clusters.npz` in the folder `out`.

    Args:
        features: A feature file. Its labels, if any, are not used.
        out: The folder.
        clusters: How many; "auto" takes the count from 2 to 20 with the best silhouette.
        method: "kmeans" or "spectral"; by default k-means above 64 dimensions, and below that
            spectral, unless it spoils groups that k-means finds clearly.
        data: Where the images are, if they have moved since `embed`.
        seed: Decides the starts of k-means and the map.

    Returns:
        "clusters", "sizes", "outliers", "method", "silhouettes" by count, and "out".
    """
    if clusters != "auto" and not str(clusters).isdecimal():
        raise UserError(f"--clusters must be a whole number or 'auto', not {clusters!r}")
    check_seed(seed)
    out, guard = as_path(out, "out"), Guard(features)
    for name, mark in _MARKS.items():
        guard.chosen(out / name, mark)
    features = read_features(features, labelled=False)
    count = None if clusters == "auto" else int(clusters)
    partition, method, evidence = find_partition(features, count, method, seed)
    points = partition.project(features.values)
    placement = partition.place(points)
    summary = {**_summarise(placement, out), "method": method, "silhouettes": evidence}
    page = render_report(features, points, placement, summary, data, seed)

    # All three are whole before the first replaces its older self.
    with (
        staged(out / "report.html") as report,
        staged(out / "clusters.npz") as saved,
        staged(out / "clusters.csv") as table,
    ):
        report.write_text(page, "utf-8", "backslashreplace")
        partition.save(saved)
        _write_table(table, features, placement)
    return summary


def assign(clusters: PathLike, features: Features | PathLike, out: PathLike) -> dict[str, Any]:
    """Places new images in saved clusters, and writes a CSV with the columns of `clusters.csv`.

    Args:
        clusters: The folder that `cluster` wrote.
        features: The new images' feature file, from the same model.
        out: The CSV.
    """
    saved, out = as_path(clusters, "clusters"), as_path(out, "out")
    saved = saved if saved.is_file() else saved / "clusters.npz"
    if Guard(features, saved, saved.with_suffix(".csv")).named(out).suffix != ".csv":
        raise UserError(f"--out must be a .csv file, and {out} is not")
    partition, features = Partition.read(saved), read_features(features, labelled=False)
    features.require_fingerprint(partition.fingerprint, "the clusters")
    features.require_width(len(partition.mean), "the clusters")
    placement = partition.place(partition.project(features.values))
    _write_table(out, features, placement)
    return _summarise(placement, out, partition.clusters.max() + 1)


def _summarise(placement: Placement, out: Path, count: int = 0) -> dict[str, Any]:
    sizes = np.bincount(placement.cluster, minlength=count).tolist()
    outliers = int((placement.isolation > 1).sum())
    return {"clusters": len(sizes), "sizes": sizes, "outliers": outliers, "out": str(out)}


def _write_table(path: Path, features: Features, placement: Placement) -> None:
    columns = {
        "id": features.catalog.ids,
        "cluster": placement.cluster,
        "confidence": placement.confidence.round(2),
        "outlier": (placement.isolation > 1).astype(int),
    }
    write_csv(path, columns)
