"""Trains classifiers on an export's frozen layers: Tables 1 to 5 of the AETv2 paper."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import trange

from tf_equivariant.artifacts.model import Arrays, Model
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.errors import UserError
from tf_equivariant.evaluation.classifiers import fit_knn
from tf_equivariant.evaluation.frozen import FrozenLayers
from tf_equivariant.evaluation.probe_heads import make_head
from tf_equivariant.evaluation.probe_recipes import PROBE_RECIPES, ProbeSettings
from tf_equivariant.evaluation.protocols import count_classes, splits
from tf_equivariant.hardware import dtype_policy

logger = logging.getLogger(__name__)

_L2 = 5e-4
Key = tuple[str, str]  # a layer and a head


def probe(model: Model, dataset: Dataset, settings: ProbeSettings) -> dict[str, Any]:
    """Fits on the train split and scores the last epoch on the test split, as `evaluate` splits.

    Returns:
        The settings used, and "probes": the "layer", "head" and "accuracy" of each.
    """
    labels = dataset.catalog.labels
    if labels is None or len(dataset.catalog.labelled()) < 7:
        raise UserError("probes need at least 7 labelled images; give --labels FILE.csv")
    split, train_rows, test_rows = next(splits(dataset.catalog, False, range(1)))
    count_classes(labels[train_rows], "the training images")
    train, test = dataset.take(train_rows), dataset.take(test_rows)

    recipe = PROBE_RECIPES[settings.protocol]
    settings = dataclasses.replace(
        settings,
        layers=tuple(dict.fromkeys(settings.layers or _default_layers(model, settings.protocol))),
        epochs=settings.epochs or recipe.epochs,
        batch_size=min(settings.batch_size or recipe.batch_size, len(train)),
    )
    frozen = FrozenLayers(model, settings.layers or (), pooled=settings.protocol == "linear")
    probes = _Probes(frozen, settings, int(labels.max()) + 1)
    probes.fit(train)
    accuracies = probes.score(test)
    return {
        **dataclasses.asdict(settings),
        "split": split,
        "train_rows": len(train),
        "test_rows": len(test),
        "probes": [
            {"layer": layer, "head": head, "accuracy": accuracy}
            for (layer, head), accuracy in accuracies.items()
        ],
    }


def _default_layers(model: Model, protocol: str) -> list[str]:
    """The paper's choices for its backbones, and the like for others."""
    maps = model.run_prepared("feature_maps", np.zeros((1, *model.manifest.image.shape), np.uint8))
    spatial = sorted(name for name in maps if maps[name].ndim == 4 and not name.startswith("fc"))
    if protocol == "linear" or not spatial:
        return spatial or sorted(maps)
    if protocol == "nonlinear":
        return spatial[-2:]
    featured = [name for name in model.manifest.description.feature_layers if name in spatial]
    return (featured or spatial[-2:])[:1]


class _Probes:
    """Every head on every layer, trained side by side on one pass through the encoder."""

    def __init__(self, frozen: FrozenLayers, settings: ProbeSettings, classes: int) -> None:
        self.frozen, self.settings = frozen, settings
        self.recipe = PROBE_RECIPES[settings.protocol]
        backbone = frozen.model.manifest.description.backbone
        keras.utils.set_random_seed(settings.seed)
        self.heads = {
            (layer, head): make_head(head, layer, shape, classes, backbone, dtype_policy("auto"))
            for layer, shape in frozen.shapes.items()
            for head in self.recipe.heads
        }
        self.voters: dict[str, Any] = {}

    def fit(self, train: Dataset) -> None:
        settings, frozen, labels = self.settings, self.frozen, np.asarray(train.catalog.labels)
        stored = frozen.store(train) if settings.stored else None
        if self.recipe.knn:
            parts = [stored] if stored else map(frozen.plain, train.batches())
            means = [{name: _average(maps) for name, maps in part.items()} for part in parts]
            for name in frozen.layers:
                self.voters[name] = fit_knn(np.concatenate([m[name] for m in means]), labels)

        random, step = np.random.default_rng(settings.seed), self._make_step()
        batches = _shuffled(len(train), settings.batch_size or 1, random)
        steps = math.ceil((settings.epochs or 0) * (len(train) // (settings.batch_size or 1)))
        logger.info("Training %d probes for %s steps.", len(self.heads), f"{steps:,}")
        for number in trange(steps, leave=False, disable=None):
            rows = next(batches)
            maps = (
                {name: np.asarray(values[rows]) for name, values in stored.items()}
                if stored
                else frozen.augmented(train.read(rows), random)
            )
            loss = step(maps, labels[rows], np.float32(self.recipe.rate(number / steps)))
            if not math.isfinite(loss):
                raise UserError("a probe diverged; try a larger --batch-size, or other --layers")

    def score(self, test: Dataset) -> dict[Key, float]:
        """Returns accuracies. Ten crops vote with their mean probabilities."""
        model, frozen = self.frozen.model, self.frozen

        @tf.function(autograph=False, reduce_retracing=True)
        def probabilities(maps: Arrays) -> list[tf.Tensor]:
            return [tf.nn.softmax(head(maps[layer])) for (layer, _), head in self.heads.items()]

        # Its own classifier is scored only on the classes that it was trained on.
        classifies = "class_probabilities" in model.manifest.signatures and (
            model.manifest.description.class_names in ((), test.catalog.class_names)
        )
        right: Counter[Key] = Counter()
        size = model.manifest.image.batch_size
        for start, images in zip(range(0, len(test), size), test.batches(), strict=True):
            votes: dict[Key, Any] = {}
            for crop in frozen.ten_crops(images) if self.settings.crops == 10 else [images]:
                maps = frozen.plain(crop)
                found = {
                    (layer, "knn"): _by_class(voter, _average(maps[layer]))
                    for layer, voter in self.voters.items()
                } | dict(zip(self.heads, probabilities(maps), strict=True))
                if classifies:
                    own = model.run_prepared("class_probabilities", crop)["probabilities"]
                    found["model", "own"] = own
                votes = {key: votes.get(key, 0) + np.asarray(each) for key, each in found.items()}
            labels = np.asarray(test.catalog.labels)[start : start + size]
            right.update({key: int((v.argmax(1) == labels).sum()) for key, v in votes.items()})
        return {key: count / len(test) for key, count in right.items()}

    def _make_step(self) -> Callable[..., tf.Tensor]:
        weights = [weight for head in self.heads.values() for weight in head.trainable_weights]
        optimizer = keras.optimizers.SGD(momentum=0.9, nesterov=True)
        optimizer.build(weights)

        @tf.function(autograph=False)
        def step(maps: Arrays, labels: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
            optimizer.learning_rate.assign(rate)
            with tf.GradientTape() as tape:
                logits = [head(maps[name], training=True) for (name, _), head in self.heads.items()]
                losses = [tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x) for x in logits]
                # The heads share no weight, so each gets the gradient of its own loss.
                loss = tf.reduce_mean(tf.add_n(losses))
            gradients = zip(tape.gradient(loss, weights), weights, strict=True)
            optimizer.apply([gradient + _L2 * w.value for gradient, w in gradients], weights)
            return loss

        return step


def _shuffled(count: int, size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield from random.permutation(count)[: count // size * size].reshape(-1, size)


def _average(maps: np.ndarray) -> np.ndarray:
    return np.asarray(maps.mean((1, 2)))


def _by_class(voter: Any, features: np.ndarray) -> np.ndarray:
    """Returns votes [N, classes], with a column too for any class that training lacked."""
    return voter.predict_proba(features) @ np.eye(voter.classes_.max() + 1)[voter.classes_]
