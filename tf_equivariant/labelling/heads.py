"""Exports a model with a head, a classifier or clusters, so that TF Serving answers with a label.

The new SavedModel wraps a loaded one, and so needs no training code. Its graphs repeat `Space`,
`Logits`, `Partition.place` and `Novelty` in TensorFlow, and tests compare the two versions.
"""

import dataclasses
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_equivariant.core.description import PREDICT, PREPARED, Head
from tf_equivariant.exports.saved_model import Endpoint, add_version
from tf_equivariant.exports.stored_encoder import read_encoder
from tf_equivariant.features.cluster_file import Partition
from tf_equivariant.features.novelty import (
    DISTANCE_WEIGHT,
    LOCAL_EXPONENT,
    SELF_MATCH_RATIO,
    Novelty,
    neighbour_count,
)
from tf_equivariant.features.preprocessing import Space
from tf_equivariant.labelling.ensemble import Logits
from tf_equivariant.labelling.predict import HeadTarget

Tensors = dict[str, tf.Tensor]

# Each new signature, and the one that gives its features.
_SOURCES = {
    PREDICT: "serving_default",
    f"{PREDICT}_bytes": "encode_bytes",
    f"{PREDICT}_values": "encode_values",
    PREPARED + PREDICT: f"{PREPARED}serving_default",
}


def export_classifier(
    target: HeadTarget, logits: Logits, names: Iterable, novelty: Novelty
) -> Path:
    """Returns the new version's folder. `names` holds the label of each logit."""

    def choose(features: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        linear, kernel = logits.linear, logits.kernel
        squares = _squared_distances(_project(features, kernel.space), kernel.landmarks)
        scores = tf.exp(-kernel.gamma * squares) @ _floats(kernel.weights) + _floats(kernel.bias)
        scores += (features - _floats(linear.mean)) @ _floats(linear.weights) + _floats(linear.bias)
        probabilities = tf.nn.softmax(scores)
        outputs = {"confidence": tf.reduce_max(probabilities, 1), "probabilities": probabilities}
        return tf.argmax(probabilities, 1), outputs

    head = Head("classifier", tuple(map(str, names)), _digest(logits, novelty))
    return _export(target, head, choose, novelty)


def export_clusters(target: HeadTarget, partition: Partition) -> Path:
    """Returns the new version's folder. A cluster's label is its name, or else its number."""

    def choose(features: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        squares = _squared_distances(_project(features, partition.space), partition.points)
        nearest = tf.math.top_k(-squares, neighbour_count(len(partition.points))).indices
        votes = tf.gather(tf.constant(partition.clusters, tf.int32), nearest)
        agreeing = tf.cast(votes == votes[:, :1], tf.float32)
        return votes[:, 0], {"confidence": tf.reduce_mean(agreeing, 1)}

    labels = tuple(name or str(number) for number, name in enumerate(partition.names))
    head = Head("clusters", labels, _digest(partition))
    return _export(target, head, choose, partition.novelty)


def _export(
    target: HeadTarget,
    head: Head,
    choose: Callable[[tf.Tensor], tuple[tf.Tensor, Tensors]],
    novelty: Novelty,
) -> Path:
    """`choose` maps features [N, D] to indices [N] into the head's labels, and other outputs."""
    saved, known = tf.saved_model.load(str(target.base)), target.manifest.description.signatures

    # All the signatures share this function, so that its constants are stored once.
    @tf.function(input_signature=[tf.TensorSpec([None, len(novelty.scale)])], autograph=False)
    def answer(features: tf.Tensor) -> Tensors:
        (index, outputs), score = choose(features), _novelty(features, novelty)
        label, outlier = tf.gather(tf.constant(head.labels), index), tf.cast(score > 1, tf.uint8)
        return {"label": label, "outlier": outlier, "novelty": score, **outputs}

    def endpoint(name: str, then: Callable[[Tensors], Tensors] = dict) -> Endpoint:
        def call(*inputs: tf.Tensor) -> Tensors:
            named = dict(zip(known[name].inputs, inputs, strict=True))
            return then(saved.signatures[name](**named))

        # `add_version` reads a signature's inputs from the names of its parameters.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(each, kind) for each in known[name].inputs]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return call

    # An older head is replaced.
    kept = [name for name in known if name not in (*_SOURCES, "manifest")]
    endpoints = {name: endpoint(name) for name in kept} | {
        name: endpoint(source, lambda outputs: answer(outputs["features"]))
        for name, source in _SOURCES.items()
        if source in known
    }
    weights = {v.ref(): v for name in kept for v in saved.signatures[name].variables}
    encoder = read_encoder(target.base, saved)
    head = dataclasses.replace(head, by_patches=novelty.by_patches)
    description = dataclasses.replace(target.manifest.description, head=head)
    draft = dataclasses.replace(target.manifest, description=description)
    return add_version(target.folder, endpoints, list(weights.values()), draft, encoder)


def _project(features: tf.Tensor, space: Space) -> tf.Tensor:
    points = (features - _floats(space.mean)) @ _floats(space.projection)
    return tf.math.l2_normalize(points, 1) if space.by_cosine else points


def _squared_distances(points: tf.Tensor, others: Any) -> tf.Tensor:
    """Returns [N, n], for points [N, d] and others [n, d]."""
    others = _floats(others)
    norms = tf.reduce_sum(tf.square(points), 1)[:, None] + tf.reduce_sum(tf.square(others), 1)
    return tf.nn.relu(norms - 2 * tf.matmul(points, others, transpose_b=True))


def _novelty(features: tf.Tensor, novelty: Novelty) -> tf.Tensor:
    squares = _squared_distances(_project(features, novelty.space), novelty.points)
    squares, rows = tf.math.top_k(-squares, neighbour_count(len(novelty.points)) + 1)
    distances = tf.sqrt(-squares)
    itself = distances[:, :1] <= SELF_MATCH_RATIO * distances[:, 1:2]
    distances, rows = (tf.where(itself, each[:, 1:], each[:, :-1]) for each in (distances, rows))
    standard = (features - _floats(novelty.space.mean)) * _floats(novelty.scale)
    explained = [tf.reduce_sum(tf.square(standard @ _floats(axes)), 1) for axes in novelty.axes]
    residual = tf.nn.relu(tf.reduce_sum(tf.square(standard), 1) - tf.minimum(*explained))
    raw = tf.sqrt(residual + tf.square(DISTANCE_WEIGHT * tf.reduce_mean(distances, 1)))
    of_neighbours = tf.reduce_mean(tf.gather(_floats(novelty.raw_scores), rows), 1)
    return raw / of_neighbours**LOCAL_EXPONENT / novelty.threshold


def _floats(values: Any) -> tf.Tensor:
    return tf.constant(values, tf.float32)


def _digest(*parts: Any) -> str:
    fields = [dataclasses.astuple(part) for part in parts]
    return hashlib.sha256(pickle.dumps(fields)).hexdigest()[:16]
