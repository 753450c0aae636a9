"""From settings to an untrained model."""

import keras

from tf_equivariant.data.format import ImageFormat
from tf_equivariant.recipes import find_recipe
from tf_equivariant.recipes.method import Method
from tf_equivariant.settings import Config


def model_class(config: Config) -> type[Method]:
    return find_recipe(config.method, config.preset).model_class()


def build_model(config: Config, image: ImageFormat, policy: str = "float32") -> Method:
    """Returns the untrained model; its weights depend on the seed alone."""
    keras.utils.set_random_seed(config.training.seed)
    return model_class(config)(
        image.shape, config.model, config.training.seed, reading=image.particulars(), dtype=policy
    )
