"""TensorBoard summaries: hyperparameters, described scalars, and captioned image grids."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont
from tensorboard.plugins.hparams import api as hparams

from tf_equivariant.core.pictures import grid
from tf_equivariant.core.settings import Config
from tf_equivariant.recipes.method import Method

_MIN_CELL_SIDE = 96  # pixels; TensorBoard would blur or squeeze a grid of smaller images
_FONT_SIZE = 16  # pixels

# What the trainer itself measures. A method describes its own terms, diagnostics and grids.
_DESCRIPTIONS = {
    "total": "The training loss: the weighted sum of the other terms in this section.",
    "loss": "The loss on these images, in inference mode and with the same random views each time.",
    "learning_rate": "The learning rate, after its warm-up and decay.",
    "gradient_norm": "The norm of the whole gradient, before `--clip-norm` limits it.",
    "examples_per_second": "Training images a second, over all replicas.",
    "knn": "The accuracy of a kNN classifier on the features. Labels serve only this score.",
    "feature_spread": "The features' standard deviation over their RMS. Near 0, they collapsed.",
}
_SECTION_NOTES = {
    "held_out": " It is measured on held-out images.",
    "training_sample": " It is measured on training images, since none are held out.",
}


class Summaries:
    """Writes a run's event file."""

    def __init__(self, folder: Path, config: Config, model: Method) -> None:
        self.writer = tf.summary.create_file_writer(str(folder), flush_millis=10_000)
        self._descriptions = {**_DESCRIPTIONS, **model.descriptions}
        self._weights, self._captions = model.term_weights(), model.captions()
        settings = {"method": config.method, "preset": config.preset, **config.flat()}
        scalar = (bool, int, float, str)
        with self.writer.as_default():
            hparams.hparams(
                {k: v if isinstance(v, scalar) else ascii(v) for k, v in settings.items()}
            )

    def scalars(self, step: int, section: str, values: Mapping[str, float]) -> None:
        with self.writer.as_default(step):
            for name, value in values.items():
                text = self._description(name) + _SECTION_NOTES.get(section, "")
                if section == "loss" and name in self._weights:
                    text += f" Its weight in the total is {self._weights[name]:g}."
                tf.summary.scalar(f"{section}/{name}", value, description=text)

    def pictures(self, step: int, grids: Mapping[str, Sequence[Any]]) -> None:
        """Writes what `Method.pictures` returned."""
        with self.writer.as_default(step):
            for name, rows in grids.items():
                captions = self._captions.get(name) or [f"Row {n + 1}" for n in range(len(rows))]
                picture = captioned_grid(rows, captions)
                tf.summary.image(name, picture[None], description=self._description(name))

    def _description(self, name: str) -> str:
        return self._descriptions.get(name, f"The method's `{name}`.")


def captioned_grid(rows: Sequence[Any], captions: Sequence[str]) -> np.ndarray:
    """Tiles rows of images [N, h, w, C], each under its caption; returns uint8 RGB."""
    strips = np.split(grid(rows, _MIN_CELL_SIDE), len(rows))
    font, parts = ImageFont.load_default(_FONT_SIZE), []
    width = max(strips[0].shape[1], *(int(font.getlength(text)) + 4 for text in captions))
    for strip, caption in zip(strips, captions, strict=True):
        part = Image.new("RGB", (width, len(strip) + 2 * _FONT_SIZE), "white")
        ImageDraw.Draw(part).text((2, _FONT_SIZE * 0.6), caption, "black", font)
        part.paste(Image.fromarray(strip), (0, 2 * _FONT_SIZE))
        parts.append(np.asarray(part))
    return np.vstack(parts)
