"""What a model can do, as its export states it. Callers ask this, and never the settings."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Transformations:
    """What `decode_transformation` recovers.

    Args:
        kind: "affine": the five parameters, from the codes. "homography": one of the AET papers'
            kind. "registration": any homography between two views of a scene.
            "isometry": the turn, mirror and shift between two poses.
        ranges: How far training strayed from the identity, by parameter.
    """

    kind: Literal["affine", "homography", "registration", "isometry"]
    ranges: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a method says of its model.

    Args:
        feature_layers: The outputs of `feature_maps` that the features are made from.
        transformations: Those that it decodes, if any.
        backbone: The name of its backbone, if it has one.
        margin: Pixels on each side of an image that the features do not see.
        mirrored: Whether it learned that a mirror image shows the same thing.
    """

    feature_layers: tuple[str, ...] = ()
    transformations: Transformations | None = None
    backbone: str | None = None
    margin: int = 0
    mirrored: bool = False


@dataclasses.dataclass(frozen=True)
class Signature:
    """Each tensor's type, by its name: "uint8", "float32", "string" and so on."""

    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Head:
    """What `predict` answers with. It lies on top of the features, and leaves them as they are."""

    kind: Literal["classifier", "clusters"]
    labels: tuple[str, ...]  # in the order of a classifier's `probabilities`, or by cluster number
    digest: str  # of its weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(Traits):
    signatures: dict[str, Signature]
    class_names: tuple[str, ...] = ()  # of `class_probabilities`, unless they are plain numbers
    head: Head | None = None

    @property
    def decodes(self) -> str | None:
        """The kind of its transformations."""
        return self.transformations.kind if self.transformations else None

    @property
    def ranges(self) -> dict[str, float]:
        return self.transformations.ranges if self.transformations else {}


# The one signature that a client must know beforehand: it gives the description of the others.
MANIFEST_SIGNATURE = Signature({"query": "string"}, {"manifest": "string"})
# Before a signature's name, this makes that of its twin for images that are prepared already.
PREPARED = "prepared_"
# The signature of a head.
PREDICT = "predict"
