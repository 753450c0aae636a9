"""A method as the trainers know it: its name, its model's class, and its presets."""

import dataclasses
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tf_equivariant.core.settings import (
    Config,
    DataSettings,
    ModelSettings,
    RunSettings,
    TrainingSettings,
)

# Muon (Jordan et al., 2024), which learns most when the budget is minutes.
QUICK_TRAINING = TrainingSettings(
    optimizer="muon",
    learning_rate=8e-3,
    schedule="trapezoid",
    warmup=0.04,
    weight_decay=0.05,
    clip_norm=5.0,
)
# Steps. This bounds a quick preset's time on a large data set.
_MAX_QUICK_STEPS = 50_000


def quick_budget(epochs: int, min_steps: int) -> Callable[[int, int], int]:
    """Returns a `default_steps` of some epochs, lengthened for small data and cut for large."""
    return lambda images, epoch: min(max(epochs * epoch, min_steps), _MAX_QUICK_STEPS)


@dataclasses.dataclass(frozen=True)
class Preset:
    """A named set of settings, which `--preset` chooses and other flags override.

    Args:
        model: The method's own settings.
        training: The optimiser and the batch size.
        default_steps: Maps the number of images and the steps in an epoch to the number of steps to
            train for, if the user gives no budget.
        data: How images are read.
        run: How often to save a checkpoint, and the like.
        for_budget: Maps a run's settings, and the names of those that the user gave, to values that
            suit its budget better than the preset's. What the user gave still overrides them.

    Example:
        >>> from tf_equivariant.recipes import ModelSettings, Preset
        >>> ten_epochs = Preset(ModelSettings(), default_steps=lambda images, epoch: 10 * epoch)
        >>> ten_epochs.default_steps(6_400, 50)
        500
    """

    model: ModelSettings
    training: TrainingSettings = dataclasses.field(default_factory=TrainingSettings)
    default_steps: Callable[[int, int], int] = lambda images, epoch: max(20 * epoch, 1_000)
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    run: RunSettings = dataclasses.field(default_factory=RunSettings)
    for_budget: Callable[[Config, Collection[str]], dict[str, Any]] = lambda config, given: {}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A method's name, model and presets.

    Args:
        name: The name in `python -m trainers.NAME` and `train(data, NAME)`.
        model: A subclass of `Method`; or "MODULE:CLASS", so that `--help` need not import it.
        presets: The presets by name. "fast" is required, and is the default.

    Example:
        >>> from tf_equivariant.recipes import ModelSettings, Preset, Recipe
        >>> recipe = Recipe("rotnet", "my_package:RotNet", {"fast": Preset(ModelSettings())})
        >>> list(recipe.presets)
        ['fast']
    """

    name: str
    model: type | str
    presets: Mapping[str, Preset]

    def __post_init__(self) -> None:
        if "fast" not in self.presets:
            raise ValueError(f'{self.name} needs a preset called "fast"; it has {[*self.presets]}')
        groups = DataSettings, TrainingSettings, RunSettings, self.presets["fast"].model
        names = [field.name for group in groups for field in dataclasses.fields(group)]
        if taken := {name for name in names if names.count(name) > 1}:
            raise ValueError(
                f"every trainer has the settings {sorted(taken)} already; rename yours"
            )

    def model_class(self) -> Any:
        """Returns the subclass of `Method`, importing it if need be."""
        return pkgutil.resolve_name(self.model) if isinstance(self.model, str) else self.model
