"""Learn image features without labels, by learning how images transform."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tf_equivariant.core.errors import UserError

if TYPE_CHECKING:
    from tf_equivariant.clustering.cluster import assign, cluster
    from tf_equivariant.commands.train import main as trainer_main
    from tf_equivariant.data.images import load_image, read_frames
    from tf_equivariant.deduplication.duplicates import duplicates
    from tf_equivariant.estimator import Encoder
    from tf_equivariant.evaluation.feature_scores import evaluate
    from tf_equivariant.exports.methods import export
    from tf_equivariant.exports.model import Model, load
    from tf_equivariant.features.embedding import embed
    from tf_equivariant.features.search import SearchIndex
    from tf_equivariant.heads.predict import predict
    from tf_equivariant.labelling.audit import audit
    from tf_equivariant.labelling.classify import classify
    from tf_equivariant.labelling.sort import sort
    from tf_equivariant.labelling.suggest import suggest
    from tf_equivariant.registration.align import align
    from tf_equivariant.registration.register import register
    from tf_equivariant.registration.upright import upright
    from tf_equivariant.training.trainer import train_model as train

# Imported on first use, so that `--help` does not wait for TensorFlow.
_HOMES = {
    "Encoder": "estimator:Encoder",
    "Model": "exports.model:Model",
    "SearchIndex": "features.search:SearchIndex",
    "align": "registration.align:align",
    "assign": "clustering.cluster:assign",
    "audit": "labelling.audit:audit",
    "classify": "labelling.classify:classify",
    "cluster": "clustering.cluster:cluster",
    "duplicates": "deduplication.duplicates:duplicates",
    "embed": "features.embedding:embed",
    "evaluate": "evaluation.feature_scores:evaluate",
    "export": "exports.methods:export",
    "load": "exports.model:load",
    "load_image": "data.images:load_image",
    "predict": "heads.predict:predict",
    "read_frames": "data.images:read_frames",
    "register": "registration.register:register",
    "sort": "labelling.sort:sort",
    "suggest": "labelling.suggest:suggest",
    "train": "training.trainer:train_model",
    "trainer_main": "commands.train:main",
    "upright": "registration.upright:upright",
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
