"""What a method is called, which model it trains, and with which settings."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tf_equivariant.core.settings import DataSettings, ModelSettings, RunSettings, TrainingSettings

if TYPE_CHECKING:
    from tf_equivariant.recipes.method import Method

# The optimiser that learns most in minutes.
QUICK_TRAINING = TrainingSettings(
    optimizer="muon",
    learning_rate=8e-3,
    schedule="trapezoid",
    warmup=0.04,
    weight_decay=0.05,
    clip_norm=5.0,
)


@dataclasses.dataclass(frozen=True)
class Preset:
    """A named set of settings.

    Args:
        model: The method's own settings.
        training: The optimiser and the batch.
        default_steps: From the number of images and the steps in an epoch to the budget, if the
            user gives none.
        data: How images are read.
        run: How often to save, and the like.
        former: Settings that it once had. A run that began with them keeps them when it resumes.
    """

    model: ModelSettings
    training: TrainingSettings = dataclasses.field(default_factory=TrainingSettings)
    default_steps: Callable[[int, int], int] = lambda images, epoch: max(20 * epoch, 1_000)
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    run: RunSettings = dataclasses.field(default_factory=RunSettings)
    former: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A method, as the trainers know it.

    Args:
        name: As in `python -m trainers.NAME`.
        model: A subclass of `Method`; or "MODULE:CLASS", so that `--help` need not import it.
        presets: By name. "fast" is the default.
    """

    name: str
    model: "type[Method] | str"
    presets: Mapping[str, Preset]

    def __post_init__(self) -> None:
        if "fast" not in self.presets:
            raise ValueError(f'{self.name} needs a preset called "fast"; it has {[*self.presets]}')
        groups = DataSettings, TrainingSettings, RunSettings, self.presets["fast"].model
        names = [field.name for group in groups for field in dataclasses.fields(group)]
        if taken := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"every trainer has these settings already: {sorted(taken)}")

    def model_class(self) -> "type[Method]":
        """Returns the model's class, importing it if need be."""
        return pkgutil.resolve_name(self.model) if isinstance(self.model, str) else self.model
