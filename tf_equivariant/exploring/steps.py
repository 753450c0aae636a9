"""The steps of `explore`: `decide` makes a plan, and `carry_out` trains, embeds and clusters."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_equivariant.clustering.cluster import cluster
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.settings import Config, flag
from tf_equivariant.exploring.budget import Speeds, schedule, time_encoder
from tf_equivariant.exploring.choice import as_asked, choose_recipe
from tf_equivariant.exploring.state import Plan, adopt_images, fixed_settings, source_settings
from tf_equivariant.exports.manifest import find_version, read_manifest, versions
from tf_equivariant.features.embedding import embed
from tf_equivariant.recipes import preset_config
from tf_equivariant.recipes.posefree import LARGE
from tf_equivariant.training.run_folder import RunFolder
from tf_equivariant.training.trainer import export_run, train

logger = logging.getLogger(__name__)

# The settings of `explore` that only the pose-free method has.
_POSE_FREE = ("distil", "own_background")
# From this many images on, the pose-free model takes the settings of its preset `large`.
_LARGE_SET = 10_000


def decide(asked: Mapping[str, Any], clusters: int | str) -> Plan:
    """Chooses a method from the images, and the pretrained encoder's use from its speed."""
    given = {"split": "all", **fixed_settings(asked)}
    method, source = given.pop("method", None), source_settings(asked)
    # The images are measured without the padding of `posefree`, which would pass for background.
    common = {name: value for name, value in given.items() if name not in _POSE_FREE}
    choice, sample, reading = choose_recipe(preset_config("aetv2", **common, **source).data)
    if clusters != "auto" and int(clusters) > sample.count:
        raise UserError(f"there are only {sample.count} images; give fewer --clusters")
    choice = as_asked(choice, method, given)
    method, settings, reason = choice.method, choice.settings, choice.reason
    given |= {} if choice.trains else {"minutes": 0}
    preset = preset_config(method).flat()
    if lacking := [flag(name) for name in _POSE_FREE if given.get(name) and name not in preset]:
        raise UserError(
            f"only posefree has {lacking[0]}, and the method is {method}, since {reason}; "
            "leave it out, or give --method posefree"
        )
    # No image is held out, since the model is for these very images.
    settings = {**settings, **({"holdout": 0} if preset["holdout"] else {}), **given}
    settings = {name: value for name, value in settings.items() if name in preset}
    # This also refuses a wrong combination before the plan is stored.
    config, speeds = preset_config(method, **settings, **source), Speeds(reading)
    if config.training.pretrained:
        with_merging = given.get("merge_tokens", choice.isolated and not config.data.tiles)
        speeds = Speeds(reading, *time_encoder(config, with_merging))
    else:
        unused = "pretrained", "merge_tokens"
        settings = {k: v for k, v in settings.items() if not k.startswith(unused)}
    # A student of a few minutes is far behind its teacher on photographs.
    can_distil = "distil" in preset and choice.isolated and "pretrained_share" not in given
    timed = schedule(config.training.minutes or 0, sample.count, speeds, can_distil, settings)
    # The strong shading of `large` would erase colours, and a student has settings of its own.
    is_large = sample.count >= _LARGE_SET and sample.image.channels == 1
    if method == "posefree" and is_large and not timed.settings.get("distil"):
        settings |= LARGE
    # The network suits the minutes asked for, since those that are left depend on a timing.
    uncut = preset_config(method, **{**settings, **timed.settings, "minutes": given["minutes"]})
    # Beside a pretrained encoder, a wider AETv2 would only make the features larger.
    suited = uncut.flat() if method == "posefree" else preset
    settings |= {name: suited[name] for name in uncut.suited} | timed.settings
    return Plan(fixed_settings(asked), method, settings, reason, sample, timed.description)


def carry_out(
    config: Config, out: Path, clusters: int | str, metadata: PathLike | None
) -> dict[str, Any]:
    """Runs the steps that are still to do. Returns `cluster`'s result, "images" and "export"."""
    run, source = RunFolder(out / "run"), source_settings(config.flat())
    # A finished model is kept, so that images that were added since cost only their embedding.
    if not (run.summary_file.exists() and versions(out / "model")):
        adopt_images(config.data, run)
        train(config)
    elif config.data.tiles and config.training.trains_nothing:
        # A small set's patches are fitted again, which is quick and leaves its features alone.
        patches = read_manifest(find_version(out / "model")).description.patches
        if not (patches and patches.sampled):
            export_run(run.path, out / "model", **source)
    logger.info("Embedding.")
    embedded = embed(out / "model", out=out / "features.npz", **source)
    logger.info("Clustering, and writing the report.")
    table = {name: source[name] for name in ("labels", "id_column", "label_column")}
    found = cluster(
        out / "features.npz", out, clusters, metadata=metadata, seed=config.training.seed, **table
    )
    return {**found, "images": embedded["images"], "export": str(versions(out / "model")[-1])}
