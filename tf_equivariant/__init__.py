"""Learn image features without labels, by learning how images transform."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tf_equivariant.errors import UserError

if TYPE_CHECKING:
    from tf_equivariant.analysis.alignment import align
    from tf_equivariant.analysis.classification import classify
    from tf_equivariant.analysis.clusters import assign, cluster
    from tf_equivariant.analysis.similarity import SearchIndex
    from tf_equivariant.artifacts.embedding import embed
    from tf_equivariant.artifacts.model import load
    from tf_equivariant.data.images import load_image
    from tf_equivariant.evaluation.protocols import evaluate

# Imported on first use, so that `--help` does not wait for TensorFlow.
_HOMES = {
    "SearchIndex": "analysis.similarity",
    "align": "analysis.alignment",
    "assign": "analysis.clusters",
    "classify": "analysis.classification",
    "cluster": "analysis.clusters",
    "embed": "artifacts.embedding",
    "evaluate": "evaluation.protocols",
    "load": "artifacts.model",
    "load_image": "data.images",
}

__all__ = [
    "SearchIndex",
    "UserError",
    "align",
    "assign",
    "classify",
    "cluster",
    "embed",
    "evaluate",
    "load",
    "load_image",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
