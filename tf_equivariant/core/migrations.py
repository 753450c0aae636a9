"""Recognises and reads the outputs of earlier releases, which kept no record of their files.

Describes an export of format 1, which lists only its settings and its signatures' names.

These tables record what those exports hold, so they do not follow later changes to the methods.
"""

import json
import re
from pathlib import Path
from typing import Any

from tf_equivariant.core.description import (
    MANIFEST_SIGNATURE,
    Description,
    Signature,
    Traits,
    Transformations,
)
from tf_equivariant.core.errors import UserError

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


_IMAGES, _FEATURES = {"images": "uint8"}, {"features": "float32"}
_MOVED = {**_IMAGES, "parameters": "float32"}
_THREE = ["block1", "block2", "block3"]
_BLOCKS = {
    None: [],
    "slim": _THREE,
    "tiny": _THREE,
    "alexnet": ["conv1", "conv2", "conv3", "conv4", "conv5", "fc6", "fc7"],
}


def describe_version1(
    signatures: list[str], settings: dict[str, Any], where: object
) -> Description:
    try:
        traits = _traits(settings)
        known = _signatures(traits, _layers(traits, settings))
        return Description(**vars(traits), signatures={name: known[name] for name in signatures})
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{where} is damaged: a setting is missing or wrong ({error})") from error


def _traits(settings: dict[str, Any]) -> Traits:
    if "patch_size" in settings:
        ranges = {"rotation": settings["rotation_range"], "zoom": settings["zoom_range"]}
        return Traits(("block3",), Transformations("registration", ranges), "slim")
    decoded = None
    if "shear_range" in settings:
        ranges = {name: settings[f"{name}_range"] for name in ("rotation", "scale", "shear")}
        ranges |= dict.fromkeys(["translation_x", "translation_y"], settings["translation_range"])
        decoded = Transformations("affine", ranges)
    if "hidden_sizes" in settings:
        return Traits(("code",), decoded, settings.get("backbone"))
    if "corner_shift" in settings:
        ranges = {"scale": settings["scale_range"], "corner_shift": settings["corner_shift"]}
        decoded = Transformations("homography", ranges)
    layers, margin = tuple(settings["feature_layers"]), settings.get("margin", 0)
    return Traits(layers, decoded, settings["backbone"], margin, settings["flip"])


def _layers(traits: Traits, settings: dict[str, Any]) -> list[str]:
    layers = _BLOCKS.get(traits.backbone, [*_THREE, "block4"])
    if last := settings.get("last_block"):
        return layers[: layers.index(last) + 1]
    if "hidden_sizes" not in settings:
        return layers
    hidden = [f"hidden{index + 1}" for index in range(len(settings["hidden_sizes"]))]
    return [*layers, *hidden, "code", *(["content", "pose"] if traits.transformations else [])]


def _signatures(traits: Traits, layers: list[str]) -> dict[str, Signature]:
    kind = traits.transformations.kind if traits.transformations else ""
    decoded = ["matrix", *{"affine": ["parameters"], "registration": ["confidence"]}.get(kind, [])]
    pair = {"source": "uint8", "target": "uint8"}
    return {
        "serving_default": Signature(_IMAGES, _FEATURES),
        "encode_bytes": Signature({"image_bytes": "string"}, _FEATURES),
        "feature_maps": Signature(_IMAGES, dict.fromkeys(layers, "float32")),
        "decode_transformation": Signature(pair, dict.fromkeys(decoded, "float32")),
        "transform": Signature(_MOVED, _IMAGES),
        "encode_transformed": Signature(_MOVED, _FEATURES),
        "class_probabilities": Signature(_IMAGES, {"probabilities": "float32"}),
        "manifest": MANIFEST_SIGNATURE,
    }
