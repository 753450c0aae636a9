"""Translates what earlier releases stored into the present formats.

A reader passes what it has read through the `upgraded_*` function for its kind, which leaves
current data as it is. There is a section for each kind: settings, runs, `.keras` files, exports,
clusters, reports, and unrecorded outputs. Two cannot be handled here: see `report.label_migration`
for the labels that a browser holds, and `artifacts` for pickles.

The tables record what those releases wrote, so they must not follow later changes to the methods.
`tests/fixtures` holds an example of each version.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.core.description import (
    MANIFEST_SIGNATURE,
    Description,
    Signature,
    Traits,
    Transformations,
)
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config, DataSettings

# Settings

# What a stored model means by lacking a setting, where that is not the class's default. When a
# default changes, or a new setting's default changes the model, enter the earlier value here.
_IMPLIED_SETTINGS: dict[str, dict[str, Any]] = {
    "EncoderSettings": {"backbone": "small"},
    "AETSettings": {
        "feature_layers": ("block2", "block3"),
        "mirror_features": False,
        "whiten_features": False,
        "view_scale": 0.75,
        "crop_area": 0.3,
        "largest_crop": 1.0,
        "decoder": "turns",
        "crops": 2,
        "temperature": 0.1,
    },
    "AEAESettings": {
        "hidden_sizes": (500, 500, 2000),
        "equivariance_weight": 0.0,
        "reconstruction_weight": 1.0,
        "slope_weight": 0.0,
        "contrastive_weight": 0.0,
        "stroke_chance": 0.0,
        "backbone": None,
    },
}
# The values that a method's preset had in an earlier release, where it has others now.
_FORMER_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("aetv2", "fast"): {
        "backbone": "quick",
        "batch_size": 128,
        "decoder": "turns",
        "feature_layers": ("block2", "block3"),
        "view_scale": 0.5,
        "crop_area": 0.15,
        "largest_crop": 0.7,
    },
    ("posefree", "fast"): {"detail": 1},
    **{
        ("aetv2", preset): {"decoder": "corners", "learning_rate": 1e-5, "schedule": "constant"}
        for preset in ("paper", "imagenet")
    },
}


def implied_settings(settings_class: type) -> dict[str, Any]:
    """Returns the value that each of a method's settings has in a stored model that lacks it.

    These values never change, so a fingerprint is a digest of the differences from them.
    """
    implied = dataclasses.asdict(settings_class())
    for base in reversed(settings_class.__mro__):
        implied |= _IMPLIED_SETTINGS.get(base.__name__, {})
    return implied


def former_settings(config: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those `stored` settings that came from an earlier form of `config`'s preset."""
    return former_search_settings(config, {name: json.dumps(x) for name, x in stored.items()})


def _without_centre_crop(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the setting `centre_crop` with `fit`. Both `fit` and `keep_size` overrode it."""
    upgraded = dict(settings)
    if upgraded.pop("centre_crop", False) and not upgraded.get("keep_size"):
        upgraded["fit"] = upgraded.get("fit") or "crop"
    return upgraded


# Runs, and the searches and explorations that hold them


def upgraded_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's `config.json`, or a search's `best.json`, in the present format."""
    upgraded = dict(stored)
    if (stored.get("method"), stored.get("preset")) == ("aetv2", "align"):
        upgraded |= {"method": "aligner", "preset": "fast"}
    settings = stored.get("settings")
    if isinstance(settings, dict) and "centre_crop" in settings:
        upgraded["settings"] = _without_centre_crop({"fit": None, **settings})
    if "format_version" in stored:
        # A run that lacks these keys ignored a label table's splits, and held images out at random.
        upgraded = {"file_splits": False, "stratified": False, **upgraded}
    return upgraded


def earlier_readings(data: DataSettings, file_splits: bool) -> list[tuple[DataSettings, bool]]:
    """Returns other values of both arguments that a stored run may have used without recording it.

    Release 0.1.0 took the segmentation masks in a folder for images, and could miss the split
    column of a wide label table.
    """
    settings = [data] if data.keep_masks else [data, dataclasses.replace(data, keep_masks=True)]
    splits = [True, False] if file_splits and data.labels else [file_splits]
    return list(itertools.product(settings, splits))[1:]


def upgraded_checkpoint(
    arrays: dict[str, np.ndarray],
    version: int,
    weight_names: Callable[[], Iterable[str]],
    where: object,
) -> dict[str, np.ndarray]:
    """Returns a checkpoint's arrays under their present names.

    Version 1 lists the model's weights in the same order, under other names. `weight_names` returns
    the present ones; it may have to build the model, so it is called only if they are needed.
    """
    if version > 1:
        return arrays
    old, new = [name for name in arrays if name.startswith("model/")], list(weight_names())
    if len(old) != len(new):
        raise UserError(
            f"{where} does not hold the network that its config.json describes; "
            "restore that file, or give a new --run-dir"
        )
    renamed = dict(zip(old, new, strict=True))
    return {renamed.get(name, name): array for name, array in arrays.items()}


def upgraded_search(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a `search.json`, whose settings are JSON text or "unset", in the present format."""
    upgraded = dict(stored)
    if stored.get("method") == '"aetv2"' and "patch_size" in stored:
        upgraded["method"] = '"aligner"'
    cropped = upgraded.pop("centre_crop", None) == "true" and stored.get("keep_size") != "true"
    if cropped and stored.get("fit", "unset") == "unset":
        upgraded["fit"] = '"crop"'
    return upgraded


def former_search_settings(config: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `former_settings` of a `search.json`, which stores each as JSON text."""
    former = _FORMER_PRESETS.get((config.method, config.preset), {})
    if stored:  # What is older than a setting has its implied value.
        implied = implied_settings(type(config.model))
        stored = {**{name: json.dumps(value) for name, value in implied.items()}, **stored}
    return {name: value for name, value in former.items() if stored.get(name) == json.dumps(value)}


def upgraded_exploration(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an `explore.json` in the present format."""
    groups = [key for key in ("asked", "settings") if isinstance(stored.get(key), dict)]
    return {**stored, **{key: _without_centre_crop(stored[key]) for key in groups}}


# `.keras` files


def upgraded_keras_config(config: Mapping[str, Any], settings_class: type) -> dict[str, Any]:
    """Returns what a method's `get_config` stored as arguments for its present constructor."""
    upgraded = dict(config)
    if isinstance(config.get("settings"), Mapping):
        upgraded["settings"] = {**implied_settings(settings_class), **config["settings"]}
    if upgraded.pop("centre_crop", False):
        upgraded["reading"] = {"centre_crop": True, **config.get("reading", {})}
    return upgraded


# Exports

_THREE_BLOCKS = ["block1", "block2", "block3"]
# The layers of each backbone that did not have four blocks.
_VERSION1_BLOCKS = {
    None: [],
    "slim": _THREE_BLOCKS,
    "tiny": _THREE_BLOCKS,
    "alexnet": ["conv1", "conv2", "conv3", "conv4", "conv5", "fc6", "fc7"],
}


def upgraded_manifest(stored: Mapping[str, Any], version: int, where: object) -> dict[str, Any]:
    """Returns an export's manifest in the present format.

    Version 1 has no description, so one is inferred from its settings and its signatures' names.
    """
    if version > 1:
        return dict(stored)
    try:
        settings = dict(stored["settings"])
        traits = _version1_traits(settings)
        known = _version1_signatures(traits, _version1_layers(traits, settings))
        signatures = {name: known[name] for name in stored["signatures"]}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{where} is damaged: an entry is missing or wrong ({error}); export the run again"
        ) from error
    return {**stored, "description": Description(**vars(traits), signatures=signatures)}


def _version1_traits(settings: dict[str, Any]) -> Traits:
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


def _version1_layers(traits: Traits, settings: dict[str, Any]) -> list[str]:
    layers = _VERSION1_BLOCKS.get(traits.backbone, [*_THREE_BLOCKS, "block4"])
    if last := settings.get("last_block"):
        return layers[: layers.index(last) + 1]
    if "hidden_sizes" not in settings:
        return layers
    hidden = [f"hidden{index + 1}" for index in range(len(settings["hidden_sizes"]))]
    return [*layers, *hidden, "code", *(["content", "pose"] if traits.transformations else [])]


def _version1_signatures(traits: Traits, layers: list[str]) -> dict[str, Signature]:
    kind = traits.transformations.kind if traits.transformations else ""
    decoded = ["matrix", *{"affine": ["parameters"], "registration": ["confidence"]}.get(kind, [])]
    images, features = {"images": "uint8"}, {"features": "float32"}
    with_parameters = {**images, "parameters": "float32"}
    pair = {"source": "uint8", "target": "uint8"}
    return {
        "serving_default": Signature(images, features),
        "encode_bytes": Signature({"image_bytes": "string"}, features),
        "feature_maps": Signature(images, dict.fromkeys(layers, "float32")),
        "decode_transformation": Signature(pair, dict.fromkeys(decoded, "float32")),
        "transform": Signature(with_parameters, images),
        "encode_transformed": Signature(with_parameters, features),
        "class_probabilities": Signature(images, {"probabilities": "float32"}),
        "manifest": MANIFEST_SIGNATURE,
    }


# Clusters


def upgraded_clusters(arrays: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
    """Returns the arrays of a `clusters.npz` in the present format.

    Version 1 has no names, and its outliers are those whose mean distance to their neighbours is
    above `outlier_distance`. A novelty score with no principal axes is the same rule.
    """
    if version > 1:
        return arrays
    width = len(arrays["mean"])
    # Version 1 compared features of more than 64 dimensions by cosine.
    arrays = {**arrays, "by_cosine": np.array(width > 64)}
    return {
        **arrays,
        **{f"novelty_{key}": arrays[key] for key in ("mean", "projection", "by_cosine", "points")},
        "names": np.full(arrays["clusters"].max() + 1, ""),
        "novelty_scale": np.zeros(width, np.float32),
        "novelty_axes": np.zeros((2, width, 0), np.float32),
        "novelty_usual": np.ones(len(arrays["points"]), np.float32),
        # The novelty score weights the mean distance by 0.3.
        "novelty_limit": np.array(0.3 * float(arrays["outlier_distance"])),
    }


# Reports


def report_data(path: Path) -> dict[str, Any]:
    """Returns the JSON that a report of any release holds, or {} if there is none."""
    page = path.read_text("utf-8", "replace")
    found = re.search(r'<script[^>]* type="application/json"[^>]*>(.*?)</script>', page, re.DOTALL)
    return json.loads(found[1]) if found else {}


def labels_in_report(path: Path) -> dict[str, str]:
    """Returns the given labels, by id, in an earlier release's report, which alone kept them."""
    return _given_labels(report_data(path))


def positional_pages(data: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the `LegacyPage`s (see `report/page/offline/data.js`) that a report's data describes.

    A report that stored labels by position is one itself. A later one lists those it replaced.
    """
    if "legacy" in data:
        return data["legacy"]["pages"]
    key, given = data["keys"]["labels"], list(_given_labels(data).items())
    return [{"key": key, "ids": data["ids"], "sameImages": True, "given": given}]


def _given_labels(data: dict[str, Any]) -> dict[str, str]:
    shown = zip(data.get("ids", ()), data.get("labels", ()), strict=False)
    return {name: label for name, label in (*shown, *data.get("elsewhere", ())) if label}


# Outputs from before `paths` kept a record of them, which only their contents identify

# Every pattern below matches in the lines that start within this many bytes.
_HEAD_BYTES = 4_096

_PROJECTOR_CONFIG = "projector_config.pbtxt"
# A zip file's first member is named from byte 30 on.
_FEATURE_FILE = rb"\APK.{28}features\.npy"
# What the head of a file holds, for each name that a command chose.
_FILE_PATTERNS = {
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
    return bool(re.search(_FILE_PATTERNS.get(path.name, _TABLE), head, re.DOTALL))


def has_label_column(path: Path) -> bool:
    """Returns whether such an output is a table with labels, which someone may have corrected."""
    return bool(re.match(rb"(\xef\xbb\xbf)?id[^\n]*\blabel\b", _head(path)))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        # The headings of a table of features run on for longer.
        return file.read(_HEAD_BYTES) + file.readline()
