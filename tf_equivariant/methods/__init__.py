"""Self-supervised methods, as Keras models."""

from tf_equivariant.methods.aeae import AEAE
from tf_equivariant.methods.aet import AET
from tf_equivariant.methods.aligner import Aligner
from tf_equivariant.methods.autoencoders import AE, DAE
from tf_equivariant.methods.method import Method
from tf_equivariant.methods.supervised import Supervised

# By the class of their settings, which is how a preset chooses its model.
MODELS: dict[type, type[Method]] = {
    model.settings_class: model for model in (AET, Aligner, Supervised, AEAE, AE, DAE)
}

__all__ = ["AE", "AEAE", "AET", "DAE", "Aligner", "Supervised"]
