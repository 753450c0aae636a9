"""The settings and presets of AEAE's baselines: the autoencoder and the denoising autoencoder."""

from pydantic import PositiveInt

from tf_equivariant.core.settings import ModelSettings, TrainingSettings, option, setting_group
from tf_equivariant.recipes.recipe import Preset, Recipe, quick_budget


@setting_group
class AESettings(ModelSettings):
    """The fully connected autoencoder. The defaults are the AEAE paper's."""

    hidden_sizes: tuple[PositiveInt, ...] = option(
        (500, 500, 2000), "widths of the encoder's layers; the decoder mirrors them", min_length=1
    )
    code_size: PositiveInt = option(15, "values in the code")
    padding: int = option(2, "black pixels added on each side", ge=0)

    def search_space(self) -> dict[str, str]:
        return {"code_size": "8:32"}


@setting_group
class DAESettings(AESettings):
    """The denoising autoencoder (Vincent et al., 2008)."""

    dropout: float = option(0.2, "probability that an input value is dropped", ge=0, lt=1)

    def search_space(self) -> dict[str, str]:
        return super().search_space() | {"dropout": "0.05:0.5"}


def paper_preset(model: AESettings) -> Preset:
    """Returns the AEAE paper's training: Adam, and more epochs for a small data set."""
    return Preset(
        model,
        TrainingSettings(batch_size=256, holdout=0),
        lambda images, epoch: (100 if images > 10_000 else 500) * epoch,
    )


def _presets(model: AESettings) -> dict[str, Preset]:
    fast = Preset(model, TrainingSettings(batch_size=256), quick_budget(epochs=25, min_steps=3_000))
    return {"fast": fast, "paper": paper_preset(model)}


AE = Recipe("ae", "tf_equivariant.recipes.autoencoder.model:AE", _presets(AESettings()))
DAE = Recipe("dae", "tf_equivariant.recipes.autoencoder.model:DAE", _presets(DAESettings()))
