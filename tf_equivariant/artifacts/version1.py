"""Describes an export of format 1, which lists only its settings and its signatures' names.

These tables record what those exports hold, so they do not follow later changes to the methods.
"""

from typing import Any

from tf_equivariant.description import (
    MANIFEST_SIGNATURE,
    Description,
    Signature,
    Traits,
    Transformations,
)
from tf_equivariant.errors import UserError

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
