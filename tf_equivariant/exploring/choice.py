"""From what the images show to a method and its settings."""

import dataclasses
from typing import Any, NamedTuple

from tf_equivariant.analysis.space import sample_rows
from tf_equivariant.data.loading import select
from tf_equivariant.exploring.identity import KnownImages
from tf_equivariant.exploring.signs import SIDE, Signs, read_signs
from tf_equivariant.settings import DataSettings

_SAMPLE = 800
# Specimens score 0.85 and more, and photographs and satellite tiles 0.3 and less.
_SAME_GROUND = 0.6
# Objects have a preferred orientation only if both rotations matter. A flow cell aligns objects,
# so that a rotation by 90° matters, and one by 180° does not.
_QUARTER_TURN = 0.3
# Lighting from one side makes a rotation by 180° matter a little, and one by 90° even less.
_HALF_TURN = 0.1
# Above this, mirror images are unlike the set, as letters are, so training does not flip them.
_HANDED = 0.25
# AEAE reconstructs every pixel through a narrow code, which suits only glyphs and silhouettes.
_LARGEST_GLYPH = 32


class Choice(NamedTuple):
    method: str
    settings: dict[str, Any]
    reason: str


def choose_recipe(data: DataSettings) -> tuple[Choice, KnownImages]:
    """Looks at a sample of the images; returns the choice, and a record of that sample."""
    selection = select(dataclasses.replace(data, image_size=(SIDE, SIDE)))
    rows = selection.rows[sample_rows(len(selection.rows), _SAMPLE)]
    sample = dataclasses.replace(selection, rows=rows, labelled=None).load()
    sides = sample.survey.tally(lambda form: max(form.height, form.width))
    glyphs = max(sides) <= _LARGEST_GLYPH and sample.format.channels == 1
    choice = _from_signs(read_signs(sample.read(slice(None))), glyphs)
    return choice, KnownImages.of(sample, len(selection.rows))


def _from_signs(signs: Signs, glyphs: bool) -> Choice:
    ground = f"{signs.same_ground:.0%} of the images have the same background"
    if signs.same_ground < _SAME_GROUND:
        reason = f"only {ground}, which suggests photographs or scenes, not isolated objects"
        return Choice("aetv2", {"pretrained_share": 0.9}, reason)
    evidence = (
        "(rotation increases an image's distance to its nearest neighbours by "
        f"{max(signs.quarter_turn, 0):.0%} at 90° and {max(signs.half_turn, 0):.0%} at 180°)"
    )
    if signs.quarter_turn < _QUARTER_TURN or signs.half_turn < _HALF_TURN:
        reason = f"{ground}, and the objects have no preferred orientation {evidence}"
        return Choice("posefree", {}, reason)
    oriented = f"the objects have a preferred orientation {evidence}"
    if glyphs:
        return Choice("aeae", {}, f"{ground}, the images are small and greyscale, and {oriented}")
    return Choice("aetv2", {"flip": signs.mirror < _HANDED}, f"{ground}, and {oriented}")
