"""The self-supervised methods, and their supervised baseline, as Keras models.

Import this module before `keras.saving.load_model`, so that it can find them, and the encoders that
`load_keras` gives.
"""

from tf_equivariant.core.description import Traits, Transformations
from tf_equivariant.core.draws import Draws
from tf_equivariant.recipes import extractor  # noqa: F401 (it registers the layers of `load_keras`)
from tf_equivariant.recipes.aeae.model import AEAE
from tf_equivariant.recipes.aet.model import AET
from tf_equivariant.recipes.aligner.model import Aligner
from tf_equivariant.recipes.autoencoder.model import AE, DAE
from tf_equivariant.recipes.method import Method
from tf_equivariant.recipes.posefree.model import PoseFree
from tf_equivariant.recipes.supervised.model import Supervised

__all__ = [
    "AE",
    "AEAE",
    "AET",
    "DAE",
    "Aligner",
    "Draws",
    "Method",
    "PoseFree",
    "Supervised",
    "Traits",
    "Transformations",
]
