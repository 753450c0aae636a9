"""The methods. Each folder holds one: its settings and presets in `recipe.py`, and its model.

Importing this package does not import TensorFlow. `tf_equivariant.methods` has the Keras models.
"""

from tf_equivariant.core.errors import choose
from tf_equivariant.core.settings import (
    Config,
    ModelSettings,
    TrainingSettings,
    option,
    setting_group,
)
from tf_equivariant.recipes.aeae.recipe import AEAE
from tf_equivariant.recipes.aet.recipe import AETV1, AETV2
from tf_equivariant.recipes.aligner.recipe import ALIGNER
from tf_equivariant.recipes.autoencoder.recipe import AE, DAE
from tf_equivariant.recipes.posefree.recipe import POSEFREE
from tf_equivariant.recipes.recipe import Preset, Recipe
from tf_equivariant.recipes.supervised.recipe import SUPERVISED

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
# Other names for a method's preset. Scripts, stored runs and default folders use them.
_ALIASES = {("aetv2", "align"): (ALIGNER, "fast")}


def register_method(recipe: Recipe) -> None:
    """Lets `train` and `trainer_main` find a method of your own by its name."""
    if RECIPES.setdefault(recipe.name, recipe) is not recipe:
        raise ValueError(f"there is a method called {recipe.name!r} already")


def presets_of(method: str) -> dict[str, tuple[Recipe, Preset]]:
    """Returns what each `--preset` of a trainer stands for."""
    own = choose(RECIPES, method, "method")
    found = {name: (own, preset) for name, preset in own.presets.items()}
    for (trainer, alias), (recipe, name) in _ALIASES.items():
        if trainer == method:
            found[alias] = recipe, recipe.presets[name]
    return found


def find_recipe(method: str, preset: str) -> Recipe:
    return choose(presets_of(method), preset, "preset")[0]


def find_preset(method: str, name: str) -> Preset:
    return choose(presets_of(method), name, "preset")[1]


def preset_config(method: str, name: str = "fast") -> Config:
    preset = find_preset(method, name)
    return Config(method, name, preset.model, preset.training, preset.data, preset.run)


def default_config(method: str, name: str) -> Config:
    """Returns what a stored run's settings are laid over: a preset may change, but not these."""
    return Config(method, name, type(find_preset(method, name).model)(), TrainingSettings())
