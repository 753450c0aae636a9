"""Times the paper's AETv2, whole pipeline, beside its bare network in stock float32 Keras."""

import statistics
import tempfile
import time

import numpy as np

from tf_equivariant.commands.console import Parser, console, start_tensorflow
from tf_equivariant.presets import preset_config

BATCH = 64
# Kernel side and widths of each block.
BLOCKS = (5, (192, 160, 96)), (5, (192,) * 3), (3, (192,) * 3), (3, (192,) * 3)


def ours(steps: int) -> float:
    """Returns pairs a second, as `summary.json` reports them."""
    from tf_equivariant.training.trainer import train

    with tempfile.TemporaryDirectory() as folder:
        images = np.random.default_rng(0).integers(0, 256, (4 * BATCH, 32, 32, 3), np.uint8)
        np.savez(f"{folder}/images.npz", images=images)
        config = preset_config("aetv2", "paper").replace(
            data=f"{folder}/images.npz",
            batch_size=BATCH,
            steps=steps,
            run_dir=f"{folder}/run",
            export_dir=f"{folder}/export",
        )
        return (train(config) or {})["examples_per_second"]


def stock(steps: int) -> float:
    """Returns pairs a second. It is spared the input, the warps, the DLT and loss (9)."""
    import keras
    import tensorflow as tf

    layers = [keras.Input((32, 32, 3))]
    pools = [keras.layers.MaxPooling2D, keras.layers.AveragePooling2D, None, None]
    for (kernel, widths), pool in zip(BLOCKS, pools, strict=True):
        for side, width in zip((kernel, 1, 1), widths, strict=True):
            layers.append(keras.layers.Conv2D(width, side, padding="same", use_bias=False))
            layers += [keras.layers.BatchNormalization(), keras.layers.ReLU()]
        layers += [pool(3, 2, padding="same")] if pool else []
    encoder = keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D()])
    decoder, optimizer = keras.layers.Dense(8), keras.optimizers.Adam(1e-5)

    @tf.function
    def step(views: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            pairs = tf.concat(tf.split(encoder(views, training=True), 2), 1)
            loss = tf.reduce_mean(tf.square(decoder(pairs)))
        weights = [*encoder.trainable_weights, *decoder.trainable_weights]
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    views, ends = tf.random.normal((2 * BATCH, 32, 32, 3)), []
    for _ in range(steps):
        float(step(views))
        ends.append(time.perf_counter())
    return BATCH * (steps - 3) / (ends[-1] - ends[2])


def main() -> None:
    parser = Parser("python -m benchmarks.nin_speed", description=__doc__)
    parser.add_argument("--steps", type=int, default=13, help="the first three are not timed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    start_tensorflow()
    rounds = [(ours(arguments.steps), stock(arguments.steps)) for _ in range(arguments.rounds)]
    for mine, theirs in rounds:
        print(f"{mine:.1f} pairs/s, against {theirs:.1f} in stock float32 Keras")
    print(f"Median ratio: {statistics.median(a / b for a, b in rounds):.2f}")


if __name__ == "__main__":
    with console():
        main()
