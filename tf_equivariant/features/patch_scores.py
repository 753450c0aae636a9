"""Gives each tile the novelty of its most novel patch. Use `score_tiles`.

The scores depend on a tile's surroundings, so they are not cached with its features, but by window,
until the frame's file changes.
"""

import hashlib
import sqlite3
from contextlib import closing

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.description import PATCH_NOVELTY
from tf_equivariant.data.cache import cache_folder
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.loading import Selection
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.data.regions.windows import windows_of
from tf_equivariant.exports.model import Model


def score_tiles(model: Model, selection: Selection, usable: Catalog) -> np.ndarray | None:
    """Returns float32 [N] for the `usable` tiles, if the model scores tiles of their size."""
    layout, source, image = model.manifest.description.windows, selection.source, selection.format
    if not (layout and isinstance(source, RegionFolder) and image.tiles == layout.tile):
        return None
    rows, scores = source.rows_of(usable.ids), np.zeros(len(source.catalog), np.float32)
    digest = hashlib.sha256(ascii((model.manifest.fingerprint, source.folder.root, image)).encode())
    path = cache_folder() / f"patches-{digest.hexdigest()[:16]}.sqlite"
    with closing(sqlite3.connect(path, timeout=600)) as cache:
        cache.execute("CREATE TABLE IF NOT EXISTS windows (key UNIQUE, height, scores)")
        for window in progress.bar("scoring patches", windows_of(source, rows, layout)):
            version = source.folder.version(source.frame_rows[window.rows[0]])
            key = ascii((version, window.box.tolist()))
            stored = cache.execute("SELECT height, scores FROM windows WHERE key = ?", [key])
            if found := stored.fetchone():
                patches = np.frombuffer(found[1], "<f4").reshape(found[0], -1)
            else:
                patches = model.run(PATCH_NOVELTY, frames=window.read(image)[None])["novelty"][0]
                values = key, len(patches), patches.astype("<f4").tobytes()
                with cache:
                    cache.execute("INSERT OR IGNORE INTO windows VALUES (?, ?, ?)", values)
            scores[window.rows] = window.tile_maxima(patches)
    return scores[rows]
