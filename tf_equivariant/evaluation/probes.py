"""Linear and nonlinear probes: classifiers trained on an export's frozen layers. Use `probe`.

These are the protocols of Tables 1 to 5 of the AETv2 paper. The linear probe on pooled feature maps
follows Zhang et al. (2017), and the nonlinear ones follow RotNet (Gidaris et al., 2018).
`feature_scores` is much quicker, and scores only the final features.
"""

import dataclasses
import itertools
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.backbones import BACKBONES, NIN, ConvolutionalBackbone
from tf_equivariant.core import progress
from tf_equivariant.core.errors import UserError, choose
from tf_equivariant.core.hardware import dtype_policy
from tf_equivariant.data.cache import cache_folder
from tf_equivariant.data.dataset import Dataset, count_classes
from tf_equivariant.evaluation.feature_scores import fit_knn, splits
from tf_equivariant.evaluation.probe_settings import PROBE_RECIPES, ProbeSettings
from tf_equivariant.exports.model import Arrays, Model
from tf_equivariant.layers.pooling import pool_to_grid

logger = logging.getLogger(__name__)

# A linear probe sees each map pooled to about this many values: AlexNet's 6 × 6 × 256.
_POOLED_VALUES = 9_216
# The fully connected heads and the L2 penalty are the papers'.
_HIDDEN_WIDTH = 200
_HIDDEN_LAYERS = {"linear": 0, "1-fc": 0, "2-fc": 1, "3-fc": 2}
_L2 = 5e-4

Key = tuple[str, str]  # a layer and a head


def probe(model: Model, dataset: Dataset, settings: ProbeSettings) -> dict[str, Any]:
    """Trains probes on the train split, and scores their last epoch on the test split.

    Data without splits is divided at random, as `evaluate` divides it.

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


class FrozenLayers:
    """Computes some of an export's layers, for images at the model's input size.

    A crop is made by shifting the image. A model with a margin then sees another window of it, as
    in a 224 px crop of 256; one without sees a black border, as in a crop of a padded image.
    If `pooled`, each convolutional map is average-pooled to its `pooled_side`.
    """

    def __init__(self, model: Model, layers: Sequence[str], pooled: bool) -> None:
        self.model, self.layers, self.pooled = model, layers, pooled
        description, image = model.manifest.description, model.manifest.image
        self.max_shift = description.margin or min(image.height, image.width) // 8
        # A model that was not trained on mirrored images, say of digits, is not probed on them.
        self.flip = description.mirrored
        blank = self.compute(np.zeros((1, *image.shape), np.uint8))
        self.shapes = {name: maps.shape[1:] for name, maps in blank.items()}

    def compute(self, images: np.ndarray) -> Arrays:
        """Returns each layer, float32 [N, ...], for prepared images [N, H, W, C]."""
        parts = []
        size = self.model.manifest.image.batch_size
        for start in range(0, len(images), size):
            maps = self.model.run_prepared("feature_maps", images[start : start + size])
            parts.append({name: self._pool(choose(maps, name, "layer")) for name in self.layers})
        return {name: np.concatenate([part[name] for part in parts]) for name in self.layers}

    def augmented(self, images: np.ndarray, random: np.random.Generator) -> Arrays:
        """Returns each layer for one random crop of each image."""
        shifts = random.integers(-self.max_shift, self.max_shift + 1, (len(images), 2))
        return self.compute(self.crops(images, shifts, random.random(len(images)) < self.flip / 2))

    def ten_crops(self, images: np.ndarray) -> list[np.ndarray]:
        """Returns the centre and the four corners, and the mirror image of each."""
        offsets = [(0, 0), *itertools.product((-self.max_shift, self.max_shift), repeat=2)]
        return [
            self.crops(images, np.tile(offset, (len(images), 1)), np.full(len(images), mirrored))
            for mirrored in (False, self.flip)
            for offset in offsets
        ]

    def crops(self, images: np.ndarray, shifts: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
        """Shifts each image's window by (down, right) pixels [N, 2], and mirrors some [N]."""
        _, height, width, _ = images.shape
        padded = np.pad(images, [(0, 0), *[(self.max_shift, self.max_shift)] * 2, (0, 0)])
        crops = []
        for image, (top, left), flip in zip(padded, shifts + self.max_shift, mirrored, strict=True):
            crop = image[top : top + height, left : left + width]
            crops.append(crop[:, ::-1] if flip else crop)
        return np.stack(crops)

    def store(self, dataset: Dataset) -> Arrays:
        """Returns each layer of every image, memory-mapped from a temporary file."""
        record = np.dtype([(name, np.float32, shape) for name, shape in self.shapes.items()])
        # The system's temporary folder may be in memory, so the file goes in the cache.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryFile(dir=cache_folder()) as file,
            progress.bar("encoding", total=len(dataset)) as bar,
        ):
            for batch in dataset.batches():
                maps = self.compute(batch).values()
                file.write(np.hstack([each.reshape(len(batch), -1) for each in maps]).data)
                bar.update(len(batch))
            file.flush()
            rows = np.memmap(file, record, "r")
        return {name: rows[name] for name in self.layers}

    def _pool(self, maps: np.ndarray) -> np.ndarray:
        if not self.pooled or maps.ndim != 4:
            return maps
        return pool_to_grid(maps, pooled_side(maps.shape[1:])).numpy()


def pooled_side(shape: tuple[int, ...]) -> int:
    """Returns the side of the grid to which a map (h, w, c) is pooled for a linear probe."""
    return max(min(round(math.sqrt(_POOLED_VALUES / shape[2])), *shape[:2]), 1)


def make_head(
    head: str, layer: str, shape: tuple[int, ...], classes: int, backbone: str | None, policy: str
) -> keras.Sequential:
    """Returns a new network from a layer's activations [N, *shape] to float32 logits [N, classes].

    `head` is "linear", "1-fc", "2-fc" or "3-fc"; "conv", which is NIN's third block; or "rest",
    which is the blocks of `backbone` that follow `layer`. `policy` is a Keras dtype policy.
    """
    if head in _HIDDEN_LAYERS:
        body = _perceptron(_HIDDEN_LAYERS[head], policy)
    elif len(shape) != 3:
        raise UserError(f"{layer} is not a convolutional layer; give --protocol linear")
    else:
        if head == "conv":
            body = [*NIN(dtype=policy).blocks["block3"]]
        else:
            body = _layers_after(layer, backbone, policy)
        body.append(keras.layers.GlobalAveragePooling2D(dtype=policy))
    logits = keras.layers.Dense(classes, dtype="float32")
    return keras.Sequential([keras.Input(shape), *body, logits])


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
        self.knns: dict[str, Any] = {}

    def fit(self, train: Dataset) -> None:
        settings, frozen, labels = self.settings, self.frozen, np.asarray(train.catalog.labels)
        stored = frozen.store(train) if settings.stored else None
        if self.recipe.knn:
            parts = [stored] if stored else map(frozen.compute, train.batches())
            means = [{name: maps.mean((1, 2)) for name, maps in part.items()} for part in parts]
            for name in frozen.layers:
                self.knns[name] = fit_knn(np.concatenate([m[name] for m in means]), labels)

        random, step = np.random.default_rng(settings.seed), self._make_step()
        batches = _shuffled(len(train), settings.batch_size or 1, random)
        steps = math.ceil((settings.epochs or 0) * (len(train) // (settings.batch_size or 1)))
        logger.info("Training %d probes for %s steps.", len(self.heads), f"{steps:,}")
        for number in progress.bar("training probes", range(steps)):
            rows = next(batches)
            if stored:
                maps = {name: np.asarray(values[rows]) for name, values in stored.items()}
            else:
                maps = frozen.augmented(train.read(rows), random)
            loss = step(maps, labels[rows], np.float32(self.recipe.rate(number / steps)))
            if not math.isfinite(loss):
                raise UserError("a probe diverged; try a larger --batch-size, or other --layers")

    def score(self, test: Dataset) -> dict[Key, float]:
        """Returns each probe's accuracy. With ten crops, their probabilities are averaged."""
        model, frozen = self.frozen.model, self.frozen

        @tf.function(autograph=False, reduce_retracing=True)
        def probabilities(maps: Arrays) -> list[tf.Tensor]:
            return [tf.nn.softmax(head(maps[layer])) for (layer, _), head in self.heads.items()]

        # An export's own classifier is scored only on the classes that it was trained on.
        classifies = "class_probabilities" in model.manifest.signatures and (
            model.manifest.description.class_names in ((), test.catalog.class_names)
        )
        correct: Counter[Key] = Counter()
        size = model.manifest.image.batch_size
        for start, images in zip(range(0, len(test), size), test.batches(), strict=True):
            totals: dict[Key, Any] = {}
            for crop in frozen.ten_crops(images) if self.settings.crops == 10 else [images]:
                maps = frozen.compute(crop)
                found = {
                    (layer, "knn"): _probabilities(knn, maps[layer].mean((1, 2)))
                    for layer, knn in self.knns.items()
                } | dict(zip(self.heads, probabilities(maps), strict=True))
                if classifies:
                    own = model.run_prepared("class_probabilities", crop)["probabilities"]
                    found["model", "own"] = own
                totals = {key: totals.get(key, 0) + np.asarray(each) for key, each in found.items()}
            labels = np.asarray(test.catalog.labels)[start : start + size]
            correct.update({key: int((v.argmax(1) == labels).sum()) for key, v in totals.items()})
        return {key: count / len(test) for key, count in correct.items()}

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


def _default_layers(model: Model, protocol: str) -> list[str]:
    """Returns the layers that the paper probes, or their counterparts in another backbone."""
    maps = model.run_prepared("feature_maps", np.zeros((1, *model.manifest.image.shape), np.uint8))
    spatial = sorted(name for name in maps if maps[name].ndim == 4 and not name.startswith("fc"))
    if protocol == "linear" or not spatial:
        return spatial or sorted(maps)
    if protocol == "nonlinear":
        return spatial[-2:]
    featured = [name for name in model.manifest.description.feature_layers if name in spatial]
    return (featured or spatial[-2:])[:1]


def _perceptron(hidden_layers: int, policy: str) -> list[keras.Layer]:
    layers = [keras.layers.Flatten(dtype=policy)]
    norm = {"momentum": 0.9, "epsilon": 1e-5, "dtype": policy}
    for _ in range(hidden_layers):
        layers += [
            keras.layers.Dense(_HIDDEN_WIDTH, use_bias=False, dtype=policy),
            keras.layers.BatchNormalization(**norm),
            keras.layers.ReLU(dtype=policy),
        ]
    if not hidden_layers:
        layers.append(keras.layers.BatchNormalization(center=False, scale=False, **norm))
    return layers


def _layers_after(layer: str, backbone: str | None, policy: str) -> list[keras.Layer]:
    sequential = {k: v for k, v in BACKBONES.items() if issubclass(v, ConvolutionalBackbone)}
    if backbone not in sequential:
        raise UserError(
            f"--protocol nonlinear rebuilds the rest of {', '.join(sequential)}, not of "
            f"{backbone}; give --protocol classifiers"
        )
    blocks = sequential[backbone](dtype=policy).blocks
    later = list(blocks)[list(blocks).index(layer) + 1 :]
    return [each for name in later for each in blocks[name]]


def _shuffled(count: int, size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield from random.permutation(count)[: count // size * size].reshape(-1, size)


def _probabilities(knn: Any, features: np.ndarray) -> np.ndarray:
    """Returns probabilities [N, classes], with zeros for a class that training lacked."""
    return knn.predict_proba(features) @ np.eye(knn.classes_.max() + 1)[knn.classes_]
