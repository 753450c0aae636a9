"""The function that a pickle from release 0.1.0 calls. That may be a trained model's only copy."""

from tf_equivariant.exports.model import _unpack

__all__ = ["_unpack"]
