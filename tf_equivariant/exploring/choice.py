"""From what the images show to a method and its settings."""

import dataclasses
from typing import Any, NamedTuple

from tf_equivariant.analysis.space import sample_rows
from tf_equivariant.data.loading import select
from tf_equivariant.exploring.signs import SIDE, Signs, read_signs
from tf_equivariant.settings import DataSettings

_SAMPLE = 800
# Specimens score 0.85 and more, and photographs and satellite tiles 0.3 and less.
_SAME_GROUND = 0.6
# Both must show. A flow cell lines things up, and a lamp shades one side, but neither is an "up".
_QUARTER_TURN, _HALF_TURN = 0.3, 0.1
_HANDED = 0.25
# AEAE reconstructs every pixel through a narrow code, which suits only glyphs and silhouettes.
_LARGEST_GLYPH = 32


class Choice(NamedTuple):
    method: str
    settings: dict[str, Any]
    reason: str


def choose_recipe(data: DataSettings) -> tuple[Choice, int]:
    """Looks at a sample; returns the choice, and how many images there are."""
    selection = select(dataclasses.replace(data, image_size=(SIDE, SIDE)))
    rows = selection.rows[sample_rows(len(selection.rows), _SAMPLE)]
    sample = dataclasses.replace(selection, rows=rows, labelled=None).load()
    sides = sample.survey.tally(lambda form: max(form.height, form.width))
    glyphs = max(sides) <= _LARGEST_GLYPH and sample.format.channels == 1
    return _from_signs(read_signs(sample.read(slice(None))), glyphs), len(selection.rows)


def _from_signs(signs: Signs, glyphs: bool) -> Choice:
    ground = f"{signs.same_ground:.0%} of the images have the same background"
    if signs.same_ground < _SAME_GROUND:
        reason = f"only {ground}, as with photographs, which a pretrained encoder knows best"
        return Choice("aetv2", {"pretrained_share": 0.9}, reason)
    turns = (
        f"a quarter turn puts one {max(signs.quarter_turn, 0):.0%} farther from the others, and a "
        f"half turn {max(signs.half_turn, 0):.0%}"
    )
    if signs.quarter_turn < _QUARTER_TURN or signs.half_turn < _HALF_TURN:
        return Choice("posefree", {}, f'{ground}, and they have no "up": {turns}')
    reason = f'{ground}, and they have an "up": {turns}'
    if glyphs:
        return Choice("aeae", {}, f"{reason}; they are small and grey")
    return Choice("aetv2", {"flip": signs.mirror < _HANDED}, reason)
