"""The `cluster` verb, which clusters images and writes a report, and `assign`, for new images."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.clustering.given_labels import (
    GivenLabels,
    check_same_regions,
    labels_by_id,
    with_stored_labels,
)
from tf_equivariant.clustering.partition import earlier_clusters, find_partition, inherit, named
from tf_equivariant.core.errors import UserError, check_seed
from tf_equivariant.core.paths import Guard, PathLike, as_path, real
from tf_equivariant.core.storage import staged
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.metadata import Column, find_batches, read_metadata
from tf_equivariant.data.regions.boxes import frames_of
from tf_equivariant.data.regions.tables import write_frame_list
from tf_equivariant.exports.model import Model
from tf_equivariant.features.cluster_file import Partition, Placement
from tf_equivariant.features.files import Features, FeatureSource, feature_files, read_features
from tf_equivariant.features.source_images import Pixels, warn_of_changed_images
from tf_equivariant.features.tables import Columns, Labels, table_path, write_or_return
from tf_equivariant.labelling.predict import head_target
from tf_equivariant.labelling.store import HISTORY_FILE, LABELS_FILE
from tf_equivariant.report.images import upright_model
from tf_equivariant.report.offline import render_report
from tf_equivariant.report.overview import OVERVIEW_FILE, Overview

logger = logging.getLogger(__name__)

# The most names that a warning lists.
_MOST_NAMED = 10
# The most novel images that a result lists.
_MOST_NOVEL = 5
# The time of k-means and of the spectral embedding grows with the number of clusters.
_MAX_CLUSTERS = 500


def cluster(
    features: FeatureSource,
    out: PathLike | None = None,
    clusters: int | str = "auto",
    *,
    method: str | None = None,
    labels: Labels | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    metadata: PathLike | None = None,
    previous: PathLike | bool = True,
    data: PathLike | None = None,
    model: Model | PathLike | None = None,
    export_dir: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Clusters images by their features, and flags outliers.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D]. Its own labels, if
            any, are not used.
        out: A folder for `clusters.csv`, `report.html` and `clusters.npz`, which `label` serves.
        clusters: How many. "auto" finds groups that are well separated, or else makes clusters
            that are fine enough to label by.
        method: "consensus", "diffusion", "kmeans" or "spectral". The default is the first, and
            the second for the fine clusters of "auto".
        labels: As `classify` takes them. They name the clusters and show in the report, and do
            not change the clusters. They add to, or correct, those that `out` remembers in
            `given-labels.csv`; so do labels that were typed into its `clusters.csv`, or given in
            `label`.
        id_column: The heading of the images' names in a table of labels, if it is not a usual one.
        label_column: The heading of its labels, likewise.
        metadata: A table of further columns, by image or by source file, for the page to colour,
            filter and sort by. `out` remembers them.
        previous: The folder of an earlier clustering. Clusters that persist keep their numbers and
            names. True means `out`, and False numbers them from 0 again.
        data: Where the images are, if they have moved since `embed`.
        model: The export that made the features; by default the one that `embed` recorded. If it
            rotates images upright, so does the report.
        export_dir: Where to export that model with the clusters on top, for `predict`.
        seed: The random seed of k-means and of the report's map.

    Returns:
        "clusters"; "sizes" and "names", by number; "kept", the numbers that persist; "outliers";
        "method"; "count_reason", why "auto" made that many; "silhouettes" by count;
        "given_labels", how many are remembered; "batches", the clusters that are nearly all of one
        value of the `metadata`; "regions", which counts their "frames", the "empty" ones and the
        "most" in one, or is None for whole images; "most_novel", five scores by id, each of another
        frame; any "export"; and "out", or with no `out` the columns "id", "cluster", "confidence",
        "outlier" and "novelty", and "label" if clusters have names.

    Example:
        >>> import numpy as np
        >>> features = np.array([[0.0, 0.0], [0.0, 0.1], [0.1, 0.0], [5.0, 5.0], [5.0, 5.1]])
        >>> cluster(features, clusters=2)["cluster"].tolist()
        [0, 0, 0, 1, 1]
    """
    check_seed(seed)
    folder = None if out is None else as_path(out, "out")
    label_file = real(labels) if isinstance(labels, str | os.PathLike) else None
    has_store = folder is not None and (folder / HISTORY_FILE).is_file()
    # These are read anyway, and the clusters' names in the first are not labels.
    own_tables = ["clusters.csv", *[LABELS_FILE] * has_store]
    if folder and label_file in [real(folder / name) for name in own_tables]:
        labels = id_column = label_column = None
    given = check_clustering(clusters, folder, Guard(*feature_files(features), labels, metadata))
    saved = _earlier_file(previous, folder)
    earlier = Partition.read(saved) if saved else None
    features = read_features(features, labelled=False)
    further = _metadata_for(features, metadata, folder, has_store)
    features = given.update(features, labels_by_id(features, labels, id_column, label_column))
    warn_of_changed_images(features, data)
    target = head_target(features, model, export_dir)
    pixels = Pixels(features, data) if folder else None
    upright = upright_model(features, model) if folder else None

    count = None if clusters == "auto" else int(clusters)
    before = None
    if saved and earlier:
        before = earlier_clusters(earlier, saved.with_suffix(".csv"), features)
    partition, account = find_partition(features, count, method, seed, before)
    placement, kept = partition.place(features.values, features.patch_novelty), list[int]()
    if earlier and before is not None:
        partition, numbers, kept = inherit(partition, placement.cluster, before, earlier.names)
        placement = placement._replace(cluster=numbers[placement.cluster])
    if folder and has_store:
        given.save()
        features = with_stored_labels(folder, features)
    inherited, partition = partition.names, named(partition, placement.cluster, features.catalog)
    if (
        count is None
        and earlier
        and (lost := sorted({*earlier.names} - {*inherited, *partition.names, ""}))
    ):
        logger.warning(
            "no cluster is named %s any more, though every label is kept; there were %d clusters, "
            "and --clusters sets the number",
            *(", ".join(map(repr, lost[:_MOST_NAMED])), len(np.unique(earlier.clusters))),
        )
    columns = _columns(features, partition, placement, given) | features.catalog.region_columns()
    summary = {**_summarise(features, partition, placement), "kept": kept}
    batches = find_batches(further, placement.cluster)
    summary |= {**account, "given_labels": len(given), "batches": batches}

    if folder and pixels:
        about = {name: account[name] for name in ("method", "count_reason")}
        about["silhouette"] = float(account["silhouettes"][summary["clusters"]])
        overview = Overview.of(features, placement, partition.names, about, further, data, seed)
        path = folder / "report.html"
        page, sheets = render_report(features, overview, pixels, upright, seed, path)
        # Labels are safe on disk before the files that they came from are replaced.
        given.save()
        # All four files are complete before any of them replaces an earlier one.
        with (
            staged(path) as report,
            staged(folder / OVERVIEW_FILE) as shown,
            staged(folder / "clusters.npz") as arrays,
            staged(folder / "clusters.csv") as table,
        ):
            report.write_text(page, "utf-8", "backslashreplace", "\n")
            dataclasses.replace(overview, upright=sheets).save(shown, folder / OVERVIEW_FILE)
            partition.save(arrays)
            write_csv(table, columns)
        write_frame_list(folder / "clusters.csv", features.catalog)
    if target:
        from tf_equivariant.labelling.heads import export_clusters

        summary["export"] = str(export_clusters(target, partition))
    return summary | ({"out": str(folder)} if folder else columns)


def assign(
    clusters: PathLike, features: FeatureSource, out: PathLike | None = None
) -> dict[str, Any]:
    """Assigns new images to saved clusters, by their nearest neighbours, and flags outliers.

    Args:
        clusters: The folder that `cluster` wrote.
        features: The new images' features, from the same model.
        out: A CSV for the columns of `clusters.csv`. Without it, they are returned.

    Example:
        >>> saved = cluster("features.npz", "clustered", clusters=3)
        >>> assign("clustered", "features.npz")["sizes"] == saved["sizes"]
        True
    """
    saved = _saved_file(as_path(clusters, "clusters"))
    out = table_path(out, Guard(*feature_files(features), saved, saved.with_suffix(".csv")))
    partition, features = Partition.read(saved), read_features(features, labelled=False)
    partition.require_same_model(features)
    warn_of_changed_images(features)
    placement = partition.place(features.values, features.patch_novelty)
    columns = _columns(features, partition, placement, GivenLabels(None))
    summary = _summarise(features, partition, placement)
    return summary | write_or_return(columns, out, features.catalog)


def check_clustering(clusters: int | str, folder: Path | None, guard: Guard) -> GivenLabels:
    """Refuses what can be refused before there are features, and returns the folder's labels."""
    if clusters != "auto":
        if not str(clusters).isdecimal():
            raise UserError(f"--clusters must be a whole number or 'auto', not {clusters!r}")
        if int(clusters) < 2:
            raise UserError(f"--clusters must be at least 2, not {clusters}")
        if int(clusters) > _MAX_CLUSTERS:
            raise UserError(f"--clusters is limited to {_MAX_CLUSTERS}; got {clusters}")
    if folder:
        guard.chosen(folder / "report.html")
        guard.chosen(folder / OVERVIEW_FILE)
        saved, table = guard.chosen(folder / "clusters.npz"), folder / "clusters.csv"
        # Only the saved names can tell typed labels from the rest of the table's `label` column.
        if saved.is_file():
            guard.merged(table)
        else:
            guard.chosen(table)
    return GivenLabels(folder)


def _metadata_for(
    features: Features, table: PathLike | None, folder: Path | None, has_store: bool
) -> list[Column]:
    """Returns the table's columns, or else the folder's; and refuses a folder of other images."""
    ids, earlier = features.catalog.ids, None
    if (
        folder
        and (folder / OVERVIEW_FILE).is_file()
        and (has_store or table is None or features.catalog.regions)
    ):
        earlier = Overview.read(folder / OVERVIEW_FILE)
    if folder and earlier:
        check_same_regions(folder, earlier.moved_regions(features.catalog))
    if earlier and earlier.shows_other_images(features):
        if has_store:
            raise UserError(
                f"{folder} holds labels of other images with the same names; give a new --out, "
                f"with its {LABELS_FILE} as --labels if they are right for these too"
            )
        earlier = None
    if table is not None:
        return read_metadata(as_path(table, "metadata"), ids, features.data_path)
    return earlier.metadata_for(ids) if earlier else []


def _saved_file(path: Path) -> Path:
    return path if path.is_file() else path / "clusters.npz"


def _earlier_file(previous: PathLike | bool, out: Path | None) -> Path | None:
    if not isinstance(previous, bool):
        return _saved_file(as_path(previous, "previous"))
    return _saved_file(out) if previous and out and (out / "clusters.npz").is_file() else None


def _summarise(features: Features, partition: Partition, placement: Placement) -> dict[str, Any]:
    return {
        "clusters": len(np.unique(partition.clusters)),
        "sizes": np.bincount(placement.cluster, minlength=len(partition.names)).tolist(),
        "names": list(partition.names),
        "outliers": int((placement.novelty > 1).sum()),
        "regions": features.catalog.region_counts(),
        "most_novel": _most_novel(features.catalog, placement.novelty),
    }


def _most_novel(catalog: Catalog, novelty: np.ndarray) -> dict[str, float]:
    """Returns the highest scores by id. Of a frame's regions, only the most novel is listed."""
    rows = np.argsort(-novelty, kind="stable")
    if catalog.regions:
        _, first = np.unique(frames_of(catalog.ids[rows]), return_index=True)
        rows = rows[np.sort(first)]
    return {catalog.ids[row]: round(float(novelty[row]), 3) for row in rows[:_MOST_NOVEL]}


def _columns(
    features: Features, partition: Partition, placement: Placement, given: GivenLabels
) -> Columns:
    columns = {
        "id": features.catalog.ids,
        "cluster": placement.cluster,
        "confidence": placement.confidence.round(2),
        "outlier": (placement.novelty > 1).astype(int),
        "novelty": placement.novelty.round(3),
    }
    pairs = zip(features.catalog.ids, placement.cluster, strict=True)
    labels = [given.typed_label(name) or partition.names[number] for name, number in pairs]
    if any(partition.names) or any(labels):
        columns["label"] = np.array(labels, object)
    return columns
