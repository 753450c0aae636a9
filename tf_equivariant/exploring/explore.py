"""The `explore` job: choose, train, embed and cluster, each only if it is still to do."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_equivariant.clustering.cluster import cluster
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.settings import Config
from tf_equivariant.core.storage import read_json
from tf_equivariant.exploring.choice import choose_recipe
from tf_equivariant.exploring.state import PLACES, Agenda, adopt_images, binding
from tf_equivariant.exports.manifest import versions
from tf_equivariant.features.embedding import embed
from tf_equivariant.recipes import preset_config
from tf_equivariant.training.joining import JOINING_PASSES, load_encoder
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.trainer import train

logger = logging.getLogger(__name__)

# Minutes of a pretrained encoder's work that may come on top of the budget.
_GRACE = 2.5


def carry_out(config: Config, out: Path, clusters: int | str) -> dict[str, Any]:
    """Returns what `cluster` does, with "images" and "export"."""
    run = RunFolder(out / "run")
    summary = run.summary_file
    # A finished model is kept, so that images that were added since cost only their embedding.
    if not (summary.exists() and read_json(summary)["steps"] and versions(out / "model")):
        adopt_images(config.data, run)
        train(config)
    logger.info("Embedding.")
    places = {name: getattr(config.data, name) for name in PLACES}
    embedded = embed(out / "model", out=out / "features.npz", **places)
    logger.info("Clustering, and writing the report.")
    table = {name: places[name] for name in ("labels", "id_column", "label_column")}
    found = cluster(out / "features.npz", out, clusters, seed=config.training.seed, **table)
    return {**found, "images": embedded["images"], "export": str(versions(out / "model")[-1])}


def decide(asked: Mapping[str, Any], clusters: int | str) -> Agenda:
    """Looks at the images, and times the pretrained encoder."""
    given = {"split": "all", **binding(asked)}
    method = given.pop("method", None)
    config = preset_config("aetv2").replace(**given, **{k: asked[k] for k in PLACES if k in asked})
    pace = _seconds_an_image(config) if config.training.pretrained else 0.0
    choice, sample = choose_recipe(config.data)
    count = sample.count
    if clusters != "auto" and int(clusters) > count:
        raise UserError(f"there are only {count} images; give fewer --clusters")
    if method in (None, choice.method):
        method, settings, reason = choice
    else:
        settings, reason = {}, "--method asks for it"
    preset = preset_config(method)
    # The images given are the ones to be grouped.
    settings = {**settings, **({"holdout": 0} if preset.training.holdout else {}), **given}
    if not pace:
        settings = {k: v for k, v in settings.items() if not k.startswith("pretrained")}
    if "flip" not in preset.flat():
        settings.pop("flip", None)
    settings["minutes"] = _minutes_left(config.training.minutes or 0, count, pace)
    preset.replace(**settings)
    return Agenda(binding(asked), method, settings, reason, sample)


def _minutes_left(minutes: float, count: int, pace: float) -> float:
    """Training makes way for the pretrained encoder, unless most of the budget would go."""
    excess = (count + min(2 * count, JOINING_PASSES)) * pace / 60 - _GRACE
    if pace:
        advice = "; --pretrained-size 112 takes a quarter of that" if excess > minutes else ""
        logger.info(
            "Embedding %s images will take %s%s.", f"{count:,}", _about(count * pace), advice
        )
    return round(minutes - excess, 1) if 0 < excess < 0.7 * minutes else minutes


def _about(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 40 else "under a minute"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 7_200
        else f"about {seconds / 3_600:.1f} hours"
    )


def _seconds_an_image(config: Config) -> float:
    encoder = load_encoder(config)
    encode = tf.function(lambda images: encoder(images)["features"], autograph=False)
    images = tf.zeros((8, *encoder.size, 3))
    encode(images).numpy()
    began = time.perf_counter()
    encode(images).numpy()
    return (time.perf_counter() - began) / len(images)
