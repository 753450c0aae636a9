"""The table of methods, and what is needed to add one.

Each folder holds one method: its settings and presets in `__init__.py`, and its Keras model in
`model.py`. To add your own, subclass `ModelSettings` and `Method`, and pass a `Recipe` to
`register_method`.

Importing this package does not import TensorFlow. `tf_equivariant.methods` has the Keras models.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.settings import (
    Config,
    ModelSettings,
    TrainingSettings,
    option,
    setting_group,
)
from tf_equivariant.recipes.aeae import AEAE
from tf_equivariant.recipes.aet import AETV1, AETV2
from tf_equivariant.recipes.aligner import ALIGNER
from tf_equivariant.recipes.autoencoder import AE, DAE
from tf_equivariant.recipes.posefree import POSEFREE
from tf_equivariant.recipes.recipe import Preset, Recipe
from tf_equivariant.recipes.supervised import SUPERVISED

__all__ = [
    "ModelSettings",
    "Preset",
    "Recipe",
    "TrainingSettings",
    "option",
    "register_method",
    "setting_group",
]

RECIPES = {each.name: each for each in (AETV2, AETV1, SUPERVISED, AEAE, AE, DAE, ALIGNER, POSEFREE)}
# The training settings that have a meaning under Keras's `fit`.
_RECIPE_SETTINGS = (
    *("batch_size", "seed", "optimizer", "learning_rate", "schedule", "warmup"),
    *("weight_decay", "l2", "clip_norm"),
)


def register_method(recipe: Recipe) -> None:
    """Lets `train` and `trainer_main` find a method of your own by its name.

    Example:
        >>> from tf_equivariant.recipes import ModelSettings, Preset, Recipe, register_method
        >>> recipe = Recipe("rotnet", "my_package:RotNet", {"fast": Preset(ModelSettings())})
        >>> register_method(recipe)  # doctest: +SKIP
    """
    if RECIPES.setdefault(recipe.name, recipe) is not recipe:
        raise ValueError(f"there is a method called {recipe.name!r} already; choose another name")


def find_recipe(method: str) -> Recipe:
    return choose(RECIPES, method, "method")


def find_preset(method: str, name: str) -> Preset:
    return choose(find_recipe(method).presets, name, "preset")


def preset_config(method: str, name: str = "fast", /, **given: Any) -> Config:
    """Returns every setting of a run: those `given`, and the preset's for the rest."""
    preset = find_preset(method, name)
    config = Config(method, name, preset.model, preset.training, preset.data, preset.run)
    return suited_to_budget(config.replace(**given), given)


def suited_to_budget(config: Config, given: Collection[str]) -> Config:
    """Returns `config` with its preset's values for that budget, but for the settings `given`."""
    values = find_preset(config.method, config.preset).for_budget(config, given)
    suited = {name: value for name, value in values.items() if name not in given}
    return dataclasses.replace(config.replace(**suited), suited=tuple(suited))


def keras_config(kind: Any, method: str | None, preset: str, changes: Mapping[str, Any]) -> Config:
    """Returns the settings for `kind.from_preset`: a preset of the trainer that trains `kind`."""
    # A subclass that has no recipe of its own uses that of its nearest base.
    trainers = {
        name: recipe
        for base in kind.__mro__
        for name, recipe in RECIPES.items()
        if recipe.model_class() is base and base.settings_class is kind.settings_class
    }
    if not trainers:
        raise UserError(f"{kind.__name__} has no presets; give register_method a Recipe for it")
    recipe = choose(trainers, method or next(iter(trainers)), f"method of {kind.__name__}")
    config = preset_config(recipe.name, preset)
    own = {*dataclasses.asdict(config.model), *_RECIPE_SETTINGS}
    for name in changes:
        choose(dict.fromkeys(sorted(own)), name, "setting")
    return config.replace(**changes)


def default_config(method: str, name: str) -> Config:
    """Returns what a stored run's settings are laid over: a preset may change, but not these."""
    settings_class = type(find_preset(method, name).model)
    model = settings_class(**migrations.implied_settings(settings_class))
    return Config(method, name, model, TrainingSettings())
