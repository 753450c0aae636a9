"""Fine-tunes an AETv2 export on a few labels, beside a linear probe and training from scratch.

Each row's hyperparameter is chosen on further labelled training images, with the first seed. Only
then is the test split scored. A seed draws the labels, the new weights and the augmentation.
"""

import functools
import math
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.aet_losses import best_rate
from benchmarks.tables import markdown, mean_and_deviation
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.settings import DataSettings

Examples = tuple[np.ndarray, np.ndarray]  # images and labels
Scorer = Callable[[Examples], float]

BATCH_SIZE = 50
VALIDATION_IMAGES = 2_000


def linear_probe(export: str, labelled: Examples, penalty: float, seed: int, epochs: int) -> Scorer:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from tf_equivariant import load

    model = load(export)
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=penalty, max_iter=1_000))
    probe.fit(model.encode(labelled[0]), labelled[1])
    return lambda examples: probe.score(model.encode(examples[0]), examples[1])


def fine_tune(export: str, labelled: Examples, rate: float, seed: int, epochs: int) -> Scorer:
    """Trains every weight, as the example in `docs/keras.md` does."""
    import keras

    from tf_equivariant import load_keras

    keras.utils.set_random_seed(seed)
    images, labels = labelled
    model = keras.Sequential(
        [
            keras.layers.RandomTranslation(0.125, 0.125, interpolation="nearest"),
            load_keras(export),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(labels.max() + 1, kernel_initializer="zeros"),
        ]
    )
    steps = epochs * math.ceil(len(images) / BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(images, labels, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
    return lambda examples: np.mean(model.predict(examples[0], 250, 0).argmax(1) == examples[1])


def main() -> None:
    parser = Parser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("model", help="an export of trainers.aetv2")
    parser.add_argument("--data", required=True, help="with labels, and train and test splits")
    parser.add_argument("--labels", type=int, default=1_000, help="the same number of each class")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    prepare_tensorflow()
    from tf_equivariant import export, load
    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.methods import AET

    manifest = load(arguments.model).manifest
    train, test = (
        load_dataset(DataSettings(arguments.data, split), manifest.image)
        for split in ("train", "test")
    )
    classes = np.asarray(train.catalog.labels)
    spare, *_ = np.split(np.random.default_rng(0).permutation(len(train)), [VALIDATION_IMAGES])
    validation = train.read(spare), classes[spare]
    testing = test.read(slice(None)), np.asarray(test.catalog.labels)

    def draw(seed: int) -> Examples:
        rows = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(len(train)), spare))
        each = arguments.labels // len(set(classes))
        rows = np.concatenate([rows[classes[rows] == label][:each] for label in set(classes)])
        return train.read(rows), classes[rows]

    def line(name: str, fit: Any, source: str, start: float) -> list[str]:
        first = functools.cache(lambda value: fit(source, draw(0), value, 0, arguments.epochs))
        best = best_rate(lambda value: first(value)(validation), start)
        others = range(1, arguments.seeds)
        scorers = [first(best), *(fit(source, draw(n), best, n, arguments.epochs) for n in others)]
        return [
            name,
            f"{best:.1g}",
            mean_and_deviation([100 * each(testing) for each in scorers], 1),
        ]

    with tempfile.TemporaryDirectory() as untrained:
        settings = {name: manifest.settings[name] for name in vars(AET.settings_class())}
        network = AET(manifest.image.shape, settings)
        network.adapt(validation[0])
        export(network, untrained, validation[0])
        lines = [
            line("Pretrained, fine-tuned", fine_tune, arguments.model, 3e-4),
            line("Pretrained, linear probe", linear_probe, arguments.model, 1e-3),
            line("Random weights, trained", fine_tune, untrained, 1e-3),
            line("Random weights, linear probe", linear_probe, untrained, 1e-3),
        ]
    print(markdown(["", "Learning rate, or C", "Accuracy, %"], lines))


if __name__ == "__main__":
    with console():
        main()
