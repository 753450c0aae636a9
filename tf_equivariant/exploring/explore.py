"""The `explore` verb. It makes every refusal that it can before TensorFlow loads."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tf_equivariant.core.errors import choose
from tf_equivariant.core.paths import PathLike, as_path
from tf_equivariant.core.settings import DataSettings
from tf_equivariant.data.in_memory import Data, training_settings
from tf_equivariant.exploring import METHODS, PRETRAINED
from tf_equivariant.exploring.state import check_metadata, check_request, locked, plan_bytes
from tf_equivariant.recipes import preset_config
from tf_equivariant.recipes.posefree import check_distillation

logger = logging.getLogger(__name__)

_SETTINGS = sorted(
    {*dataclasses.asdict(DataSettings()), "seed", "pretrained_size", "pretrained_share"}
    - {"data", "split"}
)
# What `explore` chooses for itself if it is given None.
_CHOSEN = ("method", "flip", "own_background", "merge_tokens", "distil")


def explore(
    data: Data,
    out: PathLike = "explored",
    *,
    minutes: float = 5,
    clusters: int | str = "auto",
    metadata: PathLike | None = None,
    method: str | None = None,
    flip: bool | None = None,
    own_background: bool | None = None,
    pretrained: PathLike | None = PRETRAINED,
    merge_tokens: bool | None = None,
    distil: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Chooses a method, trains it, embeds the images and clusters them. The same call resumes.

    Args:
        data: Anything that `--data` takes; or an array, a list of paths or a `tf.data.Dataset`.
        out: The folder for `model`, `features.npz`, `clusters.csv` and `report.html`.
        minutes: The training budget.
        clusters: How many to find, or "auto".
        metadata: A table of further columns, as `cluster` takes it.
        method: "posefree", "aetv2" or "aeae"; by default it is chosen from the images.
        flip: Whether to train on mirror images too; by default chosen from the images.
        own_background: Whether "posefree" subtracts each image's own background; likewise.
        pretrained: A frozen encoder whose features are joined to the trained ones: a Hugging Face
            name, a folder, or None for no download.
        merge_tokens: Whether that encoder merges the patches of plain background; by default it
            does if that saves training time.
        distil: On how many images that encoder teaches ours, in place of being joined to it. 0
            always joins; by default it distils a large set that joining would take too long for.
        settings: Any other flag of the verb, such as `labels`, `image_size` or `seed`.

    Returns:
        What `cluster` does; and "images", "export", the method as "recipe", the "reason" that it
        was chosen, and the "schedule", which says how the pretrained encoder was used.

    Example:
        >>> explore("photos", "explored", minutes=3, clusters=30)["recipe"]  # doctest: +SKIP
        'posefree'
    """
    folder = as_path(out, "out")
    for name in settings:
        choose(dict.fromkeys(_SETTINGS), name, "setting")
    if method:
        choose(dict.fromkeys(METHODS), method, "method")
    pretrained = None if pretrained == "none" else pretrained
    given = training_settings(data, folder, minutes=minutes, pretrained=pretrained, **settings)
    given.pop("split", None)  # Every split is explored.
    given |= {"method": method, "flip": flip, "own_background": own_background}
    given |= {"merge_tokens": merge_tokens, "distil": distil}
    return run_exploration(given, folder, clusters, metadata)


def run_exploration(
    given: Mapping[str, Any],
    out: Path,
    clusters: int | str,
    metadata: PathLike | None,
    announce: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda method, settings: {},
) -> dict[str, Any]:
    """Explores with the `given` settings, which include "data" and "minutes".

    `announce` gets the method and its trainer's settings before the work, and adds to the result.
    """
    settings = {k: v for k, v in given.items() if k not in _CHOSEN or v is not None}
    method = settings.pop("method", None)
    # The values take the form that JSON stores, so that `--minutes 5.0` resumes `--minutes 5`.
    config = preset_config("posefree", **settings)
    checked = config.flat()
    check_distillation(config.replace(minutes=config.training.minutes or 0))
    asked = {k: list(v) if isinstance(v := checked[k], tuple) else v for k in settings}
    asked |= {"method": method} if method else {}

    before = plan_bytes(out)
    resumed = check_request(asked, out, clusters)
    if metadata is not None:
        check_metadata(asked, as_path(metadata, "metadata"))
    logger.info("Looking at %s.", asked["data"])
    from tf_equivariant.exploring.steps import carry_out, decide

    plan = resumed or decide(asked, clusters)
    with locked(out, before):
        if not resumed:
            plan.save(out)
        trainer_settings = plan.trainer_settings(asked, out)
        logger.info("Chose %s, since %s.", plan.method, plan.reason)
        if not resumed:
            logger.info("%s", plan.schedule)
        added = announce(plan.method, trainer_settings)
        found = carry_out(preset_config(plan.method, **trainer_settings), out, clusters, metadata)
    chosen = {"recipe": plan.method, "reason": plan.reason, "schedule": plan.schedule}
    return found | chosen | added
