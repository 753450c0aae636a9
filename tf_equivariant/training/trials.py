"""A search's trials: each is a run in a folder of its own, and is scored once."""

import itertools
import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_equivariant.artifacts.model import Model, load
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.errors import UserError, is_disk_full
from tf_equivariant.evaluation.retrieval import retrieval_score
from tf_equivariant.settings import BUDGETS, Config
from tf_equivariant.storage import read_json, write_json
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.trainer import train

logger = logging.getLogger(__name__)


class Trials:
    """`base` has a full trial's budget, and `held_out` is the images [N, H, W, C] to score on."""

    def __init__(self, out: Path, base: Config, held_out: np.ndarray) -> None:
        self.out, self.base, self.held_out = out, base, held_out

    def score(self, chosen: dict[str, Any], share: float) -> dict[str, Any] | None:
        """Returns the scores of some settings at a share of the budget, or None if they fail."""
        terms = {"budget_share": share, "settings": chosen}
        folder = self._folder(terms)
        record = folder / "scores.json"
        if not record.exists():
            write_json(record, {**self._run(folder, terms), **terms})
        row = {"trial": folder.name.removeprefix("trial-"), **read_json(record)}
        return None if "failure" in row else row

    def _folder(self, terms: dict[str, Any]) -> Path:
        """Returns the folder that has scored or begun this trial, or else a new one."""
        folders = sorted(path for path in self.out.iterdir() if path.name.startswith("trial-"))
        scored = [folder for folder in folders if (folder / "scores.json").exists()]
        for folder in scored:
            if read_json(folder / "scores.json").items() >= terms.items():
                return folder
        for folder in (folder for folder in folders if folder not in scored):
            with suppress(UserError):
                RunFolder(folder).check_settings(self._config(folder, terms))
                return folder
        numbered = (self.out / f"trial-{number:02d}" for number in itertools.count(len(folders)))
        return next(folder for folder in numbered if folder not in folders)

    def _config(self, folder: Path, terms: dict[str, Any]) -> Config:
        # A promoted trial starts afresh: its schedule fitted itself to the shorter budget.
        kind = next(name for name in BUDGETS if getattr(self.base.training, name) is not None)
        amount = getattr(self.base.training, kind) * terms["budget_share"]
        budget = {kind: math.ceil(amount) if kind == "steps" else amount}
        places = {"run_dir": str(folder), "export_dir": str(folder / "export")}
        return self.base.replace(**terms["settings"], **budget, **places)

    def _retrieval(self, model: Model) -> float:
        image = model.manifest.image
        # A trial may have a size of its own.
        stretch = ImageFormat(*image.shape).conform
        return retrieval_score(
            lambda x: model.encode_prepared(stretch(x)), self.held_out, image.colour
        )

    def _run(self, folder: Path, terms: dict[str, Any]) -> dict[str, Any]:
        name = folder.name.removeprefix("trial-")
        try:
            summary = train(self._config(folder, terms)) or {}
            scores = {"retrieval": self._retrieval(load(summary["export"]))}
        except (UserError, tf.errors.OpError) as error:
            if is_disk_full(error):
                raise
            logger.warning("trial %s failed: %s", name, error)
            return {"failure": str(error)}
        finally:
            keras.backend.clear_session()
        scores |= {k: v for k, v in summary["metrics"].items() if k in ("knn", "knn_untrained")}
        writer = tf.summary.create_file_writer(str(folder), filename_suffix=".scores")
        with writer.as_default(summary["steps"]):
            for key, score in scores.items():
                tf.summary.scalar(f"objective/{key}", score)
        writer.close()
        logger.info("Trial %s: %s", name, {k: round(v, 4) for k, v in scores.items()})
        return scores
