"""Renders the page as one HTML text. `page/data.js` describes the data in it.

The report and the labelling application share the scripts in `page/`. Each adds those of its own
folder, `page/offline/` or `page/served/`, which say where labels are kept and pictures come from.
"""

import base64
import hashlib
import posixpath
import re
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from tf_equivariant.data.label_tables import UNKNOWN_MARKS
from tf_equivariant.data.metadata import find_batches
from tf_equivariant.report.overview import Overview

_PAGE = resources.files(__package__) / "page"
_IMPORT = re.compile(r'(?m)^import (?:\{[^}]*\} from )?"([^"]*)";\n')


def shared_data(overview: Overview, rows: np.ndarray) -> dict[str, Any]:
    """Returns `Data` of `page/data.js` for these sorted rows, less "sheets"."""
    clusters, confidence, novelty = overview.placement
    shown = overview.order[np.isin(overview.order, rows)]
    columns = []
    for name, kind, values, codes in overview.metadata:
        used, codes = np.unique(np.append(codes[rows], -1), return_inverse=True)
        kept = {"values": [values[code] for code in used[1:]], "codes": (codes[:-1] - 1).tolist()}
        columns.append({"name": name, "kind": kind, **kept})
    return {
        "ids": overview.images.catalog.ids[rows].tolist(),
        "clusters": clusters[rows].tolist(),
        "sizes": np.bincount(clusters).tolist(),
        "confidence": confidence[rows].astype(float).round(2).tolist(),
        # Rounding up keeps every outlier above 1.
        "novelty": (np.ceil(100 * novelty[rows].astype(float)) / 100).tolist(),
        "order": np.searchsorted(rows, shown).tolist(),
        "places": overview.places[rows].astype(float).round(4).tolist(),
        "names": {number: name for number, name in enumerate(overview.names) if name},
        "unused": len(overview.names),
        "reserved": sorted(UNKNOWN_MARKS),
        "columns": columns,
        "batches": find_batches(overview.metadata, clusters),
    }


def render_page(overview: Overview, data: dict[str, Any], served: bool) -> str:
    """Returns the HTML of the labelling application if `served`, and otherwise of the report."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = "".join(_modules(f"{'served' if served else 'offline'}/main.js", set()))
    return environment.from_string(_read("page.html")).render(
        data=data,
        served=served,
        about=overview.about,
        total=len(overview.order),
        clusters=len(np.unique(overview.placement.cluster)),
        style=_read("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _modules(name: str, seen: set[str]) -> list[str]:
    """Returns a script after all that it imports, as one module: a page on disk may import none."""
    if name in seen:
        return []
    seen.add(name)
    text, folder = _read(name), posixpath.dirname(name)
    paths = (posixpath.normpath(posixpath.join(folder, each)) for each in _IMPORT.findall(text))
    imported = [part for path in paths for part in _modules(path, seen)]
    return [*imported, re.sub(r"(?m)^export ", "", _IMPORT.sub("", text))]


def _read(name: str) -> str:
    return _PAGE.joinpath(*name.split("/")).read_text("utf-8")
