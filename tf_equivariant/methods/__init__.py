"""Self-supervised methods, as Keras models."""

from tf_equivariant.methods.aeae import AEAE
from tf_equivariant.methods.aet import AET
from tf_equivariant.methods.autoencoders import AE, DAE
from tf_equivariant.methods.method import Method

METHODS: dict[str, type[Method]] = {"aetv2": AET, "aeae": AEAE, "ae": AE, "dae": DAE}

__all__ = ["AE", "AEAE", "AET", "DAE"]
