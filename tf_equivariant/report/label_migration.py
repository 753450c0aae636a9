"""Helps `page/offline/legacy.js` to recover labels that a browser holds in the first format.

That format holds a label for each position in the page, and no ids. Its key is a hash of the data's
path, the ids shown and the labels given. So its labels can be read only by knowing those ids.
This part of `core.migrations` lives here because finding them takes the classifier and thumbnails.
"""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core import migrations
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.id_matching import locate_image
from tf_equivariant.features.cluster_file import Placement
from tf_equivariant.features.files import Features
from tf_equivariant.labelling.suggest import rows_to_label
from tf_equivariant.report.images import cut_thumbnails, storage_key

# Thumbnails to compare. Two data sets that agree on most of this many are the same.
_COMPARED = 32
# Pixels a side at which they are compared, since two pages' thumbnails may differ in size.
_COMPARED_SIDE = 16
# Mean difference, out of 255, that resizing and JPEG can cause in one image.
_TOLERANCE = 3
# Pages in the first format suggested this many images, or a fifth of a smaller set.
_SUGGESTED = 100


def legacy_data(
    features: Features,
    placement: Placement,
    seed: int,
    page: dict[str, Any],
    folder: Path | None,
    previous: Path | None,
) -> dict[str, Any]:
    """Returns `Legacy` of `page/offline/data.js`, for a new `page` that has its "ids" and "sheets".

    `folder` is where the ids' files are, if they have any. `previous` is the page that the new one
    replaces, which need not exist.
    """
    source, ids = features.data_path, page["ids"]
    pages = _replaced_pages(previous, page) if previous else []
    guesses = []
    if len(ids) < len(features.catalog):
        sample = _unlabelled_sample(features, placement, len(ids), seed)
        key = storage_key(source, sample, [""] * len(features.catalog))
        guesses.append({"key": key, "ids": sample, "given": [], "sameImages": True})
    oldest_first = _oldest_first(ids, folder)
    return {"source": source, "pages": pages, "guesses": guesses, "oldestFirst": oldest_first}


def _replaced_pages(previous: Path, page: dict[str, Any]) -> list[dict[str, Any]]:
    """Describes `previous` if it is in the first format, or else the pages that it describes."""
    # A missing or damaged page has nothing to tell, and must not stop the new one being made.
    with suppress(OSError, ValueError, LookupError):
        old = migrations.report_data(previous)
        pages = migrations.positional_pages(old)
        if pages and _show_other_images(old, page):
            return [{**each, "sameImages": False} for each in pages]
        return pages
    return []


def _show_other_images(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Returns whether two pages' thumbnails show that their ids stand for different images."""
    old_rows = {name: row for row, name in enumerate(old["ids"])}
    shared = [(old_rows[name], row) for row, name in enumerate(new["ids"]) if name in old_rows]
    if not shared or not old["sheets"]["plain"] or not new["sheets"]["plain"]:
        return not shared
    compared = np.array(shared[:: len(shared) // _COMPARED + 1])
    before = cut_thumbnails(old["sheets"], compared[:, 0], _COMPARED_SIDE)
    after = cut_thumbnails(new["sheets"], compared[:, 1], _COMPARED_SIDE)
    return np.median(np.abs(before.astype(int) - after).mean((1, 2))) > _TOLERANCE


def _unlabelled_sample(
    features: Features, placement: Placement, count: int, seed: int
) -> list[str]:
    """Returns the ids that a page in the first format showed of these clusters, given no labels."""
    ids = features.catalog.ids
    unlabelled = dataclasses.replace(features, catalog=Catalog(ids))
    suggested = rows_to_label(unlabelled, min(_SUGGESTED, len(ids) // 5 + 1), seed)
    priority = np.random.default_rng(seed).random(len(ids))
    priority[np.argsort(-placement.novelty)[: count // 100]] = 1
    priority[suggested] = priority[np.unique(placement.cluster, return_index=True)[1]] = 2
    return ids[np.sort(np.argsort(-priority)[:count])].tolist()


def _oldest_first(ids: list[str], folder: Path | None) -> list[int]:
    """Returns the rows in the order that their files arrived, or none if that is not known."""
    with suppress(OSError):
        if folder:
            # A copy may keep its modification time, but not its change time.
            times = [locate_image(folder / name)[0].stat().st_ctime_ns for name in ids]
            return np.argsort(times, kind="stable").tolist()
    return []
