"""The trainers and their exports, as a user runs them; and the machine's best matrix product."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks.speed.timing import NETWORKS, encoding, peak_megabytes, seconds_a_call
from tf_equivariant import UserError, load
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.hardware import has_bfloat16
from tf_equivariant.recipes import preset_config
from tf_equivariant.training.trainer import train

_SIDE = 4_096


def run(name: str, seconds: float) -> dict[str, float]:
    """Training covers the whole pipeline: the cache, the warps, the DLT and the loss."""
    network = NETWORKS[name]
    count = network.batch_size
    with tempfile.TemporaryDirectory() as folder:
        images = np.random.default_rng(0).integers(0, 256, (2 * count, *network.stored), np.uint8)
        Path(folder, "images").mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image.squeeze()).save(Path(folder, "images", f"{index}.bmp"))
        config = preset_config(network.method, network.preset).replace(
            data=f"{folder}/images",
            batch_size=count,
            # The budget also covers tracing and the steps that warm up.
            minutes=(seconds + 8) / 60,
            run_dir=f"{folder}/run",
            export_dir=f"{folder}/export",
        )
        summary = train(config) or {}
        if not summary["examples_per_second"]:
            raise UserError(f"{name} got no further than its warm-up steps; give more --seconds")
        found = {"training": summary["examples_per_second"], "memory": peak_megabytes()}
        dataset, model = load_dataset(config.data), load(summary["export"])
        reading = seconds_a_call(lambda: tf.constant(dataset.read(slice(count))), 0.2)
        found["input_share"] = reading * found["training"] / count
        return found | encoding(network, lambda n: model.encode(images[:n]), seconds)


def product_rates(seconds: float) -> dict[str, float]:
    """Returns operations a second in the precisions of training and of the export."""

    def rate(dtype: tf.DType) -> float:
        matrix = tf.cast(tf.random.normal((_SIDE, _SIDE)), dtype)
        return 2 * _SIDE**3 / seconds_a_call(lambda: matrix @ matrix, seconds / 4)

    single = rate(tf.float32)
    return {"training": rate(tf.bfloat16) if has_bfloat16() else single, "encoding": single}
