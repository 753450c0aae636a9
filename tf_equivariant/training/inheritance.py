"""`--init-from`: starting a run from another's weights."""

import logging
import math
from pathlib import Path

from tf_equivariant.errors import UserError
from tf_equivariant.recipes import find_preset
from tf_equivariant.recipes.method import Method
from tf_equivariant.settings import Config
from tf_equivariant.training.checkpoints import named_variables
from tf_equivariant.training.run_folder import RunFolder, Stored

logger = logging.getLogger(__name__)

_BACKBONE = "backbone"
# It belongs to the other run's last weights and its images, and is fitted again at the end.
_NEVER = "whitening"


def with_backbone_of(config: Config, origin: Stored) -> Config:
    """Puts the other run's backbone in place of the preset's."""
    usual = getattr(find_preset(config.method, config.preset).model, _BACKBONE, None)
    theirs = origin.settings.get(_BACKBONE)
    if usual and theirs and config.flat()[_BACKBONE] == usual != theirs:
        return config.replace(backbone=theirs)
    return config


def inherit(model: Method, origin: Path) -> None:
    """Takes the backbone and any other part that fits whole, and says what it left out."""
    arrays = RunFolder(origin).checkpoint().arrays
    theirs = {name: array for name, array in arrays.items() if name.startswith("model/")}
    ours = named_variables(model)
    fitting = {k for k, v in ours.items() if k in theirs and theirs[k].shape == tuple(v.shape)}
    every = theirs | ours

    def count(names: set[str]) -> int:
        return sum(math.prod(every[name].shape) for name in names)

    taken: set[str] = set()
    notes = []
    for part in dict.fromkeys(map(_part, [*ours, *theirs])):
        own, other = ({name for name in each if _part(name) == part} for each in (ours, theirs))
        # A backbone may be cut short, or have a stem for other channels, and still be the same.
        if part == _BACKBONE and own and other:
            if 2 * count(own & fitting) < min(count(own), count(other)):
                raise UserError(
                    f"{origin} is of another network: its backbone does not fit this one; "
                    "give that run's --backbone"
                )
            taken |= own & fitting
            if own - fitting or other - fitting:
                layers = {name.split("/")[2] for name in (own | other) - fitting}
                notes.append(f"the backbone's {', '.join(sorted(layers)[:6])}")
        elif own == other and own <= fitting and part != _NEVER:
            taken |= own
        else:
            notes.append(f"the {part}")
    if not taken:
        raise UserError(
            f"{origin} is of another network: no part of it fits this one; "
            "use that run's method, preset and image size"
        )
    for name in taken:
        ours[name].assign(theirs[name])
    parts = " and ".join(f"the {part}" for part in sorted(set(map(_part, taken))))
    logger.info("Took %s from %s. Left out: %s.", parts, origin, "; ".join(notes) or "nothing")


def _part(name: str) -> str:
    return name.split("/")[1]
