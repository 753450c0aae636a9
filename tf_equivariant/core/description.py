"""What a model can do, as its export states it.

A method returns its `Traits`, and exporting extends them to a `Description`. Code that uses an
export consults that description, and never the settings that the model was trained with.
"""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Transformations:
    """What `decode_transformation` recovers.

    Args:
        kind: "affine" is AEAE's five parameters; "homography" is one from the AET papers' family;
            "registration" is any homography between two views of a scene; and "isometry" is the
            rotation, reflection and translation between two poses.
        ranges: Each parameter's largest departure from the identity in training.
    """

    kind: Literal["affine", "homography", "registration", "isometry"]
    ranges: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Patches:
    """What the signature `patch_novelty` takes, and what it was fitted to."""

    tile: int  # the side of a tile, in the file's pixels
    across: int  # the most tiles on each side of a window
    sampled: bool  # whether it saw only a sample of the frames, so that more would add little
    digest: str  # of its weights


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a method says of its model.

    Args:
        feature_layers: The outputs of `feature_maps` that the features are made from.
        transformations: The transformations that it decodes, if any.
        backbone: The name of its backbone, if it has one.
        margin: Pixels on each side of an image that the features do not see.
        mirrored: Whether it was trained to be invariant to reflection.
    """

    feature_layers: tuple[str, ...] = ()
    transformations: Transformations | None = None
    backbone: str | None = None
    margin: int = 0
    mirrored: bool = False


@dataclasses.dataclass(frozen=True)
class Signature:
    """The dtype of each input and output of a SavedModel signature, by the tensor's name."""

    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Head:
    """The classifier or clusters that `predict` runs. A head does not change the features."""

    kind: Literal["classifier", "clusters"]
    labels: tuple[str, ...]  # in the order of a classifier's `probabilities`, or by cluster number
    digest: str  # of its weights
    by_patches: bool = False  # whether `predict` takes a tile's novelty from `patch_novelty`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(Traits):
    """A model's traits, and what its export holds."""

    signatures: dict[str, Signature]
    class_names: tuple[str, ...] = ()  # of `class_probabilities`, unless they are plain numbers
    head: Head | None = None
    patches: Patches | None = None

    @property
    def decodes(self) -> str | None:
        """The kind of transformation that the model decodes, if any."""
        return self.transformations.kind if self.transformations else None

    @property
    def ranges(self) -> dict[str, float]:
        return self.transformations.ranges if self.transformations else {}


# The one signature that a client must know beforehand: it gives the description of the others.
MANIFEST_SIGNATURE = Signature({"query": "string"}, {"manifest": "string"})
# This prefix names the variant of a signature that takes images that are already preprocessed.
PREPARED = "prepared_"
# The signature of a head.
PREDICT = "predict"
# The signature that scores each patch of a frame; and the key or column of each tile's highest.
PATCH_NOVELTY = "patch_novelty"
