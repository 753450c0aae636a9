"""How each of the AET papers' probes is trained, following AETv1's code.

This is apart from `probes` so that the command line can list the flags without TensorFlow.
"""

import dataclasses
from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveInt

from tf_equivariant.core.settings import option, setting_group


@setting_group
class ProbeSettings:
    """What to probe, and for how long."""

    protocol: Literal["linear", "nonlinear", "classifiers"] = option(
        "linear",
        "linear: on each pooled layer; nonlinear: retrain the backbone's later blocks; "
        "classifiers: kNN, 1-, 2- and 3-FC and conv",
    )
    layers: tuple[str, ...] | None = option(
        None, "layers to probe; by default the paper's", min_length=1
    )
    epochs: float | None = option(None, "by default the paper's 65, 50 or 200", gt=0)
    batch_size: PositiveInt | None = option(None, "by default the paper's 192 or 128")
    crops: Annotated[Literal[1, 10], BeforeValidator(int)] = option(
        1, "crops per test image: 1 or 10"
    )
    stored: bool = option(False, "encode each image once, with no augmentation: much quicker")
    seed: int = option(0, "decides the initial weights, the order and the crops", ge=0, lt=2**31)


@dataclasses.dataclass(frozen=True)
class ProbeRecipe:
    """One protocol's classifier heads, and their training schedule."""

    heads: tuple[str, ...]
    batch_size: int
    rates: dict[int, float]  # learning rates, by the epoch at which each ends
    knn: bool = False  # whether a kNN classifier is scored too

    @property
    def epochs(self) -> int:
        return max(self.rates)

    def rate(self, progress: float) -> float:
        """Returns the learning rate after the fraction `progress` of the epochs, in [0, 1)."""
        return next(rate for end, rate in self.rates.items() if progress * self.epochs < end)


PROBE_RECIPES = {
    "linear": ProbeRecipe(("linear",), 192, {5: 0.01, 25: 2e-3, 45: 4e-4, 65: 8e-5}),
    "nonlinear": ProbeRecipe(("rest",), 192, {20: 0.01, 30: 2e-3, 40: 4e-4, 50: 8e-5}),
    "classifiers": ProbeRecipe(
        ("1-fc", "2-fc", "3-fc", "conv"), 128, {100: 0.1, 150: 0.01, 200: 1e-3}, knn=True
    ),
}
