"""Times the trainers and their exports, as a user runs them."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.speed.timing import NETWORKS, encoding, peak_megabytes
from tf_equivariant import UserError, load
from tf_equivariant.exploring import PRETRAINED
from tf_equivariant.features.embedding import at_precision
from tf_equivariant.recipes import preset_config
from tf_equivariant.training.trainer import train


def run(name: str, seconds: float, bfloat16: bool) -> dict[str, float]:
    """Training covers the whole pipeline: the cache, the warps, the DLT and the loss."""
    network = NETWORKS[name]
    count, precision = network.batch_size, "bfloat16" if bfloat16 else "float32"
    frozen: dict[str, Any] = {"steps": 0, "pretrained": PRETRAINED}
    with tempfile.TemporaryDirectory() as folder:
        images = np.random.default_rng(0).integers(0, 256, (2 * count, *network.stored), np.uint8)
        Path(folder, "images").mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image.squeeze()).save(Path(folder, "images", f"{index}.bmp"))
        config = preset_config(network.method, network.preset).replace(
            data=f"{folder}/images",
            batch_size=count,
            precision=precision,
            # The budget also covers tracing and the steps that warm up.
            **({"minutes": (seconds + 8) / 60} if network.views else frozen),
            run_dir=f"{folder}/run",
            export_dir=f"{folder}/export",
        )
        summary = train(config) or {}
        if network.views and not summary["examples_per_second"]:
            raise UserError(f"{name} got no further than its warm-up steps; give more --seconds")
        found = {"training": summary["examples_per_second"], "memory": peak_megabytes()}
        model = at_precision(load(summary["export"]), precision)
        timed = encoding(network, lambda n: model.encode(images[:n]), seconds)
        return found | timed if network.views else timed
