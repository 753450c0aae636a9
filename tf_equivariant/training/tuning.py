"""Hyperparameter search with keras-tuner. Use `tune`.

The algorithms are Hyperband (Li et al., 2018), Bayesian optimisation and random search. Each trial
is an ordinary run in a folder of its own, scored by kNN accuracy or by retrieval on held-out
images. A search resumes from `search.json` and from each trial's `scores.json`.
"""

import dataclasses
import itertools
import logging
import math
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
from scipy.stats import spearmanr

from tf_equivariant.core import migrations
from tf_equivariant.core.errors import Interrupted, UserError, choose, is_disk_full
from tf_equivariant.core.paths import Guard
from tf_equivariant.core.settings import BUDGETS, Config, DataSettings, RunSettings, flag
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.images import conform
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.evaluation.retrieval import retrieval_score
from tf_equivariant.exports.model import Model, load
from tf_equivariant.training.plan import make_plan
from tf_equivariant.training.run_folder import RunFolder, binding_settings, unless_given
from tf_equivariant.training.trainer import train
from tf_equivariant.training.workers import Workers

logger = logging.getLogger(__name__)

# Hyperband's rungs get 1, 3 and 9 of these units, of which a full trial has 9.
_BUDGET_UNITS = 9
# Its three brackets start with 9, 5 and 3 trials, which must all differ.
_INITIAL_TRIALS = 17
_DEFAULT_MINUTES = 2  # for a full trial, if no budget is given
# Images held out by default, and the most that retrieval ranks. Its cost grows with their square.
_HELD_OUT = 1_000


def default_space(config: Config) -> dict[str, str]:
    """Returns the default search space: the main settings that have an effect in `config`."""
    return {"learning_rate": "1e-4:2e-2", **config.model.search_space()}


def as_searched(config: Config, out: Path) -> Config:
    """Returns `config` with the preset's values as they were when the search in `out` began."""
    terms = read_json(out / "search.json") if (out / "search.json").is_file() else {}
    return unless_given(config, migrations.former_search_settings(config, terms))


def tune(
    config: Config,
    out: Path,
    space: Mapping[str, str],
    algorithm: str,
    trials: int,
    objective: str | None,
) -> dict[str, Any]:
    """Starts or resumes a search in `out`, and writes the best settings to `out/best.json`.

    Args:
        config: The settings that are not varied. Its budget is one full trial's.
        out: The search's folder.
        space: The values to try for each setting, as "LOW:HIGH" or "A,B,C".
        algorithm: "hyperband", "bayesian" or "random".
        trials: The most trials to run.
        objective: "knn" or "retrieval"; by default kNN if there are labels.
    """
    base = config.replace(holdout=config.training.holdout or _HELD_OUT)
    if all(getattr(base.training, name) is None for name in BUDGETS):
        base = base.replace(minutes=_DEFAULT_MINUTES)
    hyperparameters = _parse_space(space, base)
    if (workers := Workers(base.run)).count > 1:
        raise UserError("a search runs on one machine; unset TF_CONFIG")
    plan = make_plan(base, load_dataset(base.data), workers.replicas)
    if len(plan.held_out) < 10:
        raise UserError("a search scores on a tenth of the images, so it needs at least 100")
    labelled = len(plan.held_out.catalog.labelled()) and len(plan.training.catalog.labelled())
    if objective == "knn" and not labelled:
        raise UserError("--objective knn needs labels; use --objective retrieval")
    objective = objective or ("knn" if labelled else "retrieval")

    guard = Guard()
    guard.chosen(out / "search.json")
    guard.chosen(out / "best.json")
    with RunFolder(out).locked():
        terms = {"space": space, "algorithm": algorithm, "objective": objective}
        _record_search(
            out, {**terms, **binding_settings(base), "data": plan.training.fingerprint()}
        )
        if algorithm == "hyperband" and (grid := _small_grid(hyperparameters)):
            algorithm, hyperparameters = "grid", grid
        oracle = _oracle(algorithm, objective, hyperparameters, base.training.seed)
        scorer = Trials(out, base, plan.held_out.sample(_HELD_OUT).read(slice(None)))
        with tempfile.TemporaryDirectory() as scratch:
            search = _Search(oracle, scorer, trials, scratch)
            try:
                search.search(verbose=0)
            except keras_tuner.errors.FatalError as fatal:
                raise fatal.__cause__ or fatal from None
        if not (rows := search.rows):
            raise UserError("every trial failed; see the warnings above, and change --vary")
        # A short trial's score says little about a full run, so the longest ones come first.
        rows.sort(key=lambda row: (row["budget_share"], row[objective]), reverse=True)
        if rows[0]["budget_share"] < 1:
            logger.warning("no trial has had the whole budget; give more --trials")
        dropped = {*BUDGETS, *dataclasses.asdict(RunSettings())}
        best = {
            k: v
            for k, v in config.replace(**rows[0]["settings"]).flat().items()
            if k not in dropped
        }
        write_json(
            out / "best.json", {"method": config.method, "preset": config.preset, "settings": best}
        )

    agreement = math.nan
    if labelled and len(rows) > 2:
        agreement = spearmanr(*([row[name] for row in rows] for name in ("knn", "retrieval")))[0]
    return {
        "objective": objective,
        "trials": rows,
        "failed": search.failed,
        "rank_correlation": None if math.isnan(agreement) else float(agreement),
        "best": str(out / "best.json"),
    }


class Trials:
    """Trains and scores each trial once, and remembers its scores in its folder.

    Args:
        out: The search's folder.
        base: The settings that are not varied, with a full trial's budget.
        held_out: The images [N, H, W, C] on which retrieval is scored.
    """

    def __init__(self, out: Path, base: Config, held_out: np.ndarray) -> None:
        self.out, self.base, self.held_out = out, base, held_out

    def score(self, chosen: dict[str, Any], share: float) -> dict[str, Any] | None:
        """Returns the scores of `chosen` at a fraction of the budget, or None if it fails."""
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
        # A promoted trial starts afresh: its learning rate has decayed over the shorter budget.
        kind = next(name for name in BUDGETS if getattr(self.base.training, name) is not None)
        amount = getattr(self.base.training, kind) * terms["budget_share"]
        budget = {kind: math.ceil(amount) if kind == "steps" else amount}
        folders = {"run_dir": str(folder), "export_dir": str(folder / "export")}
        return self.base.replace(**terms["settings"], **budget, **folders)

    def _retrieval(self, model: Model) -> float:
        image = model.manifest.image
        # A trial may have a size of its own.
        stretched = ImageFormat(*image.shape)
        return retrieval_score(
            lambda x: model.encode_prepared(conform(x, stretched)), self.held_out, image.colour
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
                text = f"The trial's final `{key}` score on held-out images."
                tf.summary.scalar(f"objective/{key}", score, description=text)
        writer.close()
        logger.info("Trial %s: %s", name, {k: round(v, 4) for k, v in scores.items()})
        return scores


class _Search(keras_tuner.Tuner):
    """Runs the trials that a keras-tuner oracle proposes.

    keras-tuner writes its state in place, so a killed process could leave that unreadable. The
    oracle therefore always starts afresh from its seed, and `Trials` replays the stored scores.
    """

    def __init__(self, oracle: Any, trials: Trials, max_trials: int, scratch: str) -> None:
        super().__init__(oracle, directory=scratch, project_name="oracle")
        self.trials, self.rows, self.failed = trials, list[dict[str, Any]](), 0
        # It is set here, since Hyperband's constructor has no such argument.
        oracle.max_trials = max_trials

    def run_trial(self, trial: Any, **_: Any) -> dict[str, float]:
        values = trial.hyperparameters.values
        chosen = {k: v for k, v in values.items() if not k.startswith("tuner/")}
        chosen = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in chosen.items()}
        try:
            row = self.trials.score(
                chosen, values.get("tuner/epochs", _BUDGET_UNITS) / _BUDGET_UNITS
            )
        except Interrupted as stop:
            raise KeyboardInterrupt from stop
        except Exception as error:
            # The settings are not to blame. keras-tuner would print any other error, and go on.
            raise keras_tuner.errors.FatalError(str(error)) from error
        self.rows += [row] if row and row not in self.rows else []
        self.failed += row is None
        # A failed trial gets the worst score, since Hyperband would otherwise wait for it forever.
        return {name: (row or {}).get(name, 0.0) for name in ("knn", "retrieval")}


def _parse_space(space: Mapping[str, str], base: Config) -> Any:
    """Parses the search space. Unless it is declared in advance, Hyperband runs no trial."""
    fixed = {
        *BUDGETS,
        "holdout",
        *dataclasses.asdict(RunSettings()),
        *dataclasses.asdict(DataSettings()),
    }
    known = {name: value for name, value in base.flat().items() if name not in fixed}
    hyperparameters = keras_tuner.HyperParameters()
    for name, text in space.items():
        choose(known, name, "setting to vary")
        words = text.split(":" if ":" in text else ",")
        values = [base.replace(**{name: word}).flat()[name] for word in words]
        if ":" not in text and not isinstance(values[0], tuple):
            hyperparameters.Choice(name, words)
        elif len(values) == 2 and type(values[0]) in (int, float) and values[0] < values[1]:
            low, high = values
            declare = hyperparameters.Int if isinstance(low, int) else hyperparameters.Float
            declare(name, low, high, sampling="log" if 0 < 10 * low <= high else "linear")
        else:
            raise UserError(f"{flag(name)} cannot vary over {text!r}; write LOW:HIGH or A,B,C")
    return hyperparameters


def _small_grid(hyperparameters: Any) -> Any:
    """Returns the space as a grid if it is too small to start Hyperband, and otherwise None."""
    kinds, choices = keras_tuner.HyperParameters(), []
    for each in hyperparameters.space:
        config = each.get_config()
        if isinstance(config.get("min_value"), float):
            return None
        values = config.get("values") or range(config["min_value"], config["max_value"] + 1)
        choices.append((each.name, values))
    if math.prod(len(values) for _, values in choices) >= _INITIAL_TRIALS:
        return None
    for name, values in choices:
        kinds.Choice(name, list(values))
    return kinds


def _oracle(algorithm: str, objective: str, hyperparameters: Any, seed: int) -> Any:
    oracles = keras_tuner.oracles
    kinds = {
        "hyperband": (oracles.HyperbandOracle, {"max_epochs": _BUDGET_UNITS, "factor": 3}),
        "bayesian": (oracles.BayesianOptimizationOracle, {"num_initial_points": 5}),
        "random": (oracles.RandomSearchOracle, {}),
        "grid": (oracles.GridSearchOracle, {}),
    }
    kind, extra = choose(kinds, algorithm, "algorithm")
    return kind(
        keras_tuner.Objective(objective, "max"),
        hyperparameters=hyperparameters,
        seed=seed + 1,  # keras-tuner takes 0 for no seed.
        **extra,
    )


def _record_search(out: Path, terms: dict[str, Any]) -> None:
    """Records the search's definition in `search.json`, and refuses to resume a different one."""
    path = out / "search.json"
    old = migrations.upgraded_search(read_json(path)) if path.exists() else terms
    if changed := [name for name in old if old[name] != terms.get(name)]:
        raise UserError(f"{out} holds a search with another {changed[0]}; give a new --out")
    write_json(path, terms)
