"""Learn image features without labels, by learning how images transform."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tf_equivariant.errors import UserError

if TYPE_CHECKING:
    from tf_equivariant.analysis.alignment import align
    from tf_equivariant.analysis.audit import audit
    from tf_equivariant.analysis.classification import classify
    from tf_equivariant.analysis.clusters import assign, cluster
    from tf_equivariant.analysis.duplicates import duplicates
    from tf_equivariant.analysis.heads import predict
    from tf_equivariant.analysis.registration.stacks import register
    from tf_equivariant.analysis.similarity import SearchIndex
    from tf_equivariant.analysis.sorting import sort
    from tf_equivariant.analysis.suggestions import suggest
    from tf_equivariant.analysis.uprighting import upright
    from tf_equivariant.artifacts.embedding import embed
    from tf_equivariant.artifacts.from_keras import export
    from tf_equivariant.artifacts.model import Model, load
    from tf_equivariant.commands.train import main as trainer_main
    from tf_equivariant.data.images import load_image, read_frames
    from tf_equivariant.estimator import Encoder
    from tf_equivariant.evaluation.protocols import evaluate
    from tf_equivariant.training.trainer import train_model as train

# Imported on first use, so that `--help` does not wait for TensorFlow.
_HOMES = {
    "Encoder": "estimator:Encoder",
    "Model": "artifacts.model:Model",
    "SearchIndex": "analysis.similarity:SearchIndex",
    "align": "analysis.alignment:align",
    "assign": "analysis.clusters:assign",
    "audit": "analysis.audit:audit",
    "classify": "analysis.classification:classify",
    "cluster": "analysis.clusters:cluster",
    "duplicates": "analysis.duplicates:duplicates",
    "embed": "artifacts.embedding:embed",
    "evaluate": "evaluation.protocols:evaluate",
    "export": "artifacts.from_keras:export",
    "load": "artifacts.model:load",
    "load_image": "data.images:load_image",
    "predict": "analysis.heads:predict",
    "read_frames": "data.images:read_frames",
    "register": "analysis.registration.stacks:register",
    "sort": "analysis.sorting:sort",
    "suggest": "analysis.suggestions:suggest",
    "train": "training.trainer:train_model",
    "trainer_main": "commands.train:main",
    "upright": "analysis.uprighting:upright",
}

__all__ = [
    "Encoder",
    "Model",
    "SearchIndex",
    "UserError",
    "align",
    "assign",
    "audit",
    "classify",
    "cluster",
    "duplicates",
    "embed",
    "evaluate",
    "export",
    "load",
    "load_image",
    "predict",
    "read_frames",
    "register",
    "sort",
    "suggest",
    "train",
    "trainer_main",
    "upright",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_HOMES[name]}")
