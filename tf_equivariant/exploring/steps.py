"""The steps of `explore`: `decide` makes a plan, and `carry_out` trains, embeds and clusters."""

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
from tf_equivariant.exploring.state import Plan, adopt_images, fixed_settings, source_settings
from tf_equivariant.exports.manifest import versions
from tf_equivariant.features.embedding import embed
from tf_equivariant.recipes import preset_config
from tf_equivariant.training.joining import JOINING_PASSES, load_encoder
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.trainer import train

logger = logging.getLogger(__name__)

# The pretrained encoder may work for this many minutes on top of the budget. Training is shortened
# by any excess.
_GRACE_MINUTES = 2.5
# If the excess reaches this share of the budget, too little would be left, and nothing is cut.
_LARGEST_CUT = 0.7


def decide(asked: Mapping[str, Any], clusters: int | str) -> Plan:
    """Chooses a method from the images, and a budget from the pretrained encoder's speed."""
    given = {"split": "all", **fixed_settings(asked)}
    method = given.pop("method", None)
    config = preset_config("aetv2", **given, **source_settings(asked))
    seconds_each = _seconds_per_image(config) if config.training.pretrained else 0.0
    choice, sample = choose_recipe(config.data)
    count = sample.count
    if clusters != "auto" and int(clusters) > count:
        raise UserError(f"there are only {count} images; give fewer --clusters")
    if method in (None, choice.method):
        method, settings, reason = choice
    else:
        settings, reason = {}, "you gave it as --method"
    preset = preset_config(method)
    # No image is held out, since the model is for these very images.
    settings = {**settings, **({"holdout": 0} if preset.training.holdout else {}), **given}
    if not seconds_each:
        settings = {k: v for k, v in settings.items() if not k.startswith("pretrained")}
    if "flip" not in preset.flat():
        settings.pop("flip", None)
    settings["minutes"] = _minutes_left(config.training.minutes or 0, count, seconds_each)
    # This also refuses a wrong combination before the plan is stored.
    suited = preset_config(method, **settings).suited
    # The minutes left depend on a timing, which must not decide what network is trained.
    settings |= {name: preset.flat()[name] for name in suited}
    return Plan(fixed_settings(asked), method, settings, reason, sample)


def carry_out(config: Config, out: Path, clusters: int | str) -> dict[str, Any]:
    """Runs the steps that are still to do. Returns `cluster`'s result, "images" and "export"."""
    run = RunFolder(out / "run")
    summary = run.summary_file
    # A finished model is kept, so that images that were added since cost only their embedding.
    if not (summary.exists() and read_json(summary)["steps"] and versions(out / "model")):
        adopt_images(config.data, run)
        train(config)
    logger.info("Embedding.")
    source = source_settings(config.flat())
    embedded = embed(out / "model", out=out / "features.npz", **source)
    logger.info("Clustering, and writing the report.")
    table = {name: source[name] for name in ("labels", "id_column", "label_column")}
    found = cluster(out / "features.npz", out, clusters, seed=config.training.seed, **table)
    return {**found, "images": embedded["images"], "export": str(versions(out / "model")[-1])}


def _minutes_left(minutes: float, count: int, seconds_each: float) -> float:
    """Returns the training budget that is left beside the pretrained encoder's work."""
    excess = (count + min(2 * count, JOINING_PASSES)) * seconds_each / 60 - _GRACE_MINUTES
    if seconds_each:
        advice = "; --pretrained-size 112 takes a quarter of that" if excess > minutes else ""
        duration = _duration(count * seconds_each)
        logger.info("Embedding %s images will take %s%s.", f"{count:,}", duration, advice)
    return round(minutes - excess, 1) if 0 < excess < _LARGEST_CUT * minutes else minutes


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 40 else "under a minute"
    if seconds < 7_200:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3_600:.1f} hours"


def _seconds_per_image(config: Config) -> float:
    encoder = load_encoder(config)
    encode = tf.function(lambda images: encoder(images)["features"], autograph=False)
    images = tf.zeros((8, *encoder.size, 3))
    encode(images).numpy()  # The first call traces the graph, and is not timed.
    began = time.perf_counter()
    encode(images).numpy()
    return (time.perf_counter() - began) / len(images)
