"""Gives each tile the novelty of its most novel patch. Use `score_tiles`.

The scores depend on a tile's surroundings, so they are not cached with its features, but by window,
until the frame's file changes.
"""

import hashlib
import logging
import sqlite3
from contextlib import closing

import numpy as np

from tf_equivariant.core import progress
from tf_equivariant.core.description import PATCH_NOVELTY
from tf_equivariant.core.errors import UserError
from tf_equivariant.data.cache import cache_folder
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.data.loading import Selection
from tf_equivariant.data.regions.source import RegionFolder
from tf_equivariant.data.regions.windows import Window, windows_of
from tf_equivariant.exports.model import Model

logger = logging.getLogger(__name__)


def score_tiles(model: Model, selection: Selection, usable: Catalog) -> np.ndarray | None:
    """Returns float32 [N] for the `usable` tiles, if the model scores tiles of their size."""
    patches, source, image = model.manifest.description.patches, selection.source, selection.format
    if not (patches and isinstance(source, RegionFolder)):
        return None
    if image.tiles != patches.tile:
        logger.info(
            "The model scores patches only with --tiles %d, so novelty is of whole regions.",
            patches.tile,
        )
        return None
    rows, scores = source.catalog.rows_of(usable.ids), np.zeros(len(source.catalog), np.float32)
    digest = hashlib.sha256(ascii((patches.digest, source.folder.root, image)).encode())
    path = cache_folder() / f"patches-{digest.hexdigest()[:16]}.sqlite"

    def score(window: Window) -> None:
        key = ascii((source.folder.version(source.frame_rows[window.rows[0]]), window.box.tolist()))
        stored = cache.execute("SELECT height, scores FROM windows WHERE key = ?", [key])
        if found := stored.fetchone():
            novelty = np.frombuffer(found[1], "<f4").reshape(found[0], -1)
        else:
            try:
                pixels = window.read(image)
            except UserError:
                if (window.box == source.regions.boxes[window.rows[0]]).all():
                    raise
                # A tile that was skipped for its values spoils the window, but not the others.
                for tile in window.tile_by_tile():
                    score(tile)
                return
            novelty = model.run(PATCH_NOVELTY, frames=pixels[None])["novelty"][0]
            values = key, len(novelty), novelty.astype("<f4").tobytes()
            with cache:
                cache.execute("INSERT OR IGNORE INTO windows VALUES (?, ?, ?)", values)
        scores[window.rows] = window.tile_maxima(novelty)

    with closing(sqlite3.connect(path, timeout=600)) as cache:
        cache.execute("CREATE TABLE IF NOT EXISTS windows (key UNIQUE, height, scores)")
        for window in progress.bar("scoring patches", windows_of(source, rows, patches.across)):
            score(window)
    return scores[rows]
