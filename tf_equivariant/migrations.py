"""Recognises and reads the outputs of earlier releases, which kept no record of their files."""

import json
import re
from pathlib import Path

# Every pattern below matches in the lines that start within this many bytes.
_HEAD_BYTES = 4_096

_PROJECTOR_CONFIG = "projector_config.pbtxt"
# A zip file's first member is named from byte 30 on.
_FEATURE_FILE = rb"\APK.{28}features\.npy"
# The files whose names the commands chose.
_STARTS = {
    "explore.json": rb'"asked": \{',
    "clusters.npz": rb"\APK.{28}mean\.npy",
    "report.html": rb"Content-Security-Policy.*<title>\d+ clusters?</title>",
    "summary.json": rb'"steps": \d+,\s+"resumed_from_step"',
    "search.json": rb'"space": .*"algorithm": ',
    "best.json": rb'"method": .*"preset": .*"settings": ',
    "equivariance.json": rb'"images": \d+,\s+"(pairs|error)"',
    _PROJECTOR_CONFIG: rb'tensor_path: "features\.bytes"',
    "metadata.tsv": rb"\Aid\t[^\n]*row\r?\n",
    "models.config": (
        rb'\Amodel_config_list \{\n  config \{\n    name: "[^\n]*"\n    base_path: "[^\n]*"\n'
        rb'    model_platform: "tensorflow"\n    model_version_policy \{ [^\n]* \}\n  \}\n\}\n\Z'
    ),
    "batching.config": (
        rb"\Amax_batch_size \{ value: \d+ \}\nbatch_timeout_micros \{ value: 2000 \}\n"
        rb"max_enqueued_batches \{ value: 64 \}\n\Z"
    ),
}
# The headings of each command's CSV file after `id`. That of `suggest` is missing on purpose: it
# cannot be told from a label file.
_HEADINGS = {
    "assign": rb"cluster,confidence,outlier(,label)?\r\n",
    "audit": rb"label,suggested,score\r\n",
    "classify": rb"label,confidence\r\n",
    "duplicates": rb"(group,keep|against)\r\n",
    "embed": rb"(label,)?(split,)?f0(,f\d+)*\r\n",
    "predict": rb"label,confidence,outlier\r\n",
    "register": rb"x,y,angle,zoom,confidence,confident(,m\d\d){9}\r\n",
    "upright": rb"angle,mirrored,confidence,x,y,file\r\n",
}
_TABLE = rb"\A(\xef\xbb\xbf)?id,(" + b"|".join(_HEADINGS.values()) + b")"


def is_unrecorded_output(path: Path) -> bool:
    """Returns whether a file has the form of an earlier release's output."""
    if path.name == "features.bytes":
        # Bare numbers have no form, so the configuration that names them decides.
        config = path.with_name(_PROJECTOR_CONFIG)
        return config.is_file() and is_unrecorded_output(config)
    head = _head(path)
    if re.search(_FEATURE_FILE, head, re.DOTALL):
        # Other programs' feature files start alike, but lack this member. A zip file's list of
        # members is at its end.
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _HEAD_BYTES))
            return b"source.npy" in file.read()
    return bool(re.search(_STARTS.get(path.name, _TABLE), head, re.DOTALL))


def has_label_column(path: Path) -> bool:
    """Returns whether such an output is a table with labels, which someone may have corrected."""
    return bool(re.match(rb"(\xef\xbb\xbf)?id[^\n]*\blabel\b", _head(path)))


def labels_in_report(path: Path) -> dict[str, str]:
    """Returns the given labels, by id, in an earlier release's report, which alone kept them."""
    page = path.read_text("utf-8", "replace")
    found = re.search(r'<script[^>]* type="application/json"[^>]*>(.*?)</script>', page, re.DOTALL)
    data = json.loads(found[1]) if found else {}
    shown = zip(data.get("ids", ()), data.get("labels", ()), strict=False)
    return {name: label for name, label in (*shown, *data.get("elsewhere", ())) if label}


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        # The headings of a table of features run on for longer.
        return file.read(_HEAD_BYTES) + file.readline()
