"""The settings and presets of the supervised baseline, an upper bound for the other methods."""

from tf_equivariant.core.settings import option, setting_group
from tf_equivariant.recipes.encoder import (
    ALEXNET,
    NIN,
    EncoderSettings,
    cifar_preset,
    fast_preset,
    imagenet_preset,
)
from tf_equivariant.recipes.recipe import Recipe


@setting_group
class SupervisedSettings(EncoderSettings):
    """A backbone with a classifier, trained on labels. The defaults are the `fast` preset."""

    classes: int | None = option(None, "the number of classes; by default the data's", ge=2)


# The papers quote this baseline from others, with no recipe; these are usual ones.
SUPERVISED = Recipe(
    "supervised",
    "tf_equivariant.recipes.supervised.model:Supervised",
    {
        "fast": fast_preset(SupervisedSettings()),
        "paper": cifar_preset(
            SupervisedSettings(**NIN, last_block="block3"),
            200,
            optimizer="nesterov",
            learning_rate=0.1,
        ),
        "imagenet": imagenet_preset(
            SupervisedSettings(**ALEXNET),
            90,
            batch_size=256,
            optimizer="nesterov",
            learning_rate=0.05,
        ),
    },
)
