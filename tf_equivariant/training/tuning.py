"""A search over a method's settings, with keras-tuner."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import tensorflow as tf
from keras_tuner.src import config as tuner_config
from scipy.stats import spearmanr

from tf_equivariant.artifacts.model import load
from tf_equivariant.data.loading import load_dataset
from tf_equivariant.errors import UserError, choose, is_disk_full
from tf_equivariant.evaluation.retrieval import retrieval_score
from tf_equivariant.settings import BUDGETS, Config, DataSettings, RunSettings, flag
from tf_equivariant.storage import read_json, write_json
from tf_equivariant.training.plan import make_plan
from tf_equivariant.training.run_folder import RunFolder, binding_settings
from tf_equivariant.training.trainer import Interrupted, train
from tf_equivariant.training.workers import Workers

logger = logging.getLogger(__name__)

_SPACE = {
    "learning_rate": "1e-4:2e-2",
    "temperature": "0.05:0.5",
    "crop_area": "0.1:0.7",
    "colour_jitter": "0.0:0.8",
    "code_size": "8:32",
    "dropout": "0.05:0.5",
    "equivariance_weight": "0.0:10",
}
# Hyperband's rounds get 1, 3 and 9 ninths of the budget.
_ROUND_UNITS = 9
_DEFAULT_MINUTES = 2


def default_space(config: Config) -> dict[str, str]:
    """Returns the ranges of the main settings that the method has, and that have an effect."""
    settings = config.flat()
    if not settings.get("contrastive_weight"):
        settings.pop("temperature", None)
    return {name: values for name, values in _SPACE.items() if name in settings}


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
        space: "LOW:HIGH" or "A,B,C" by setting.
        algorithm: "hyperband", "bayesian" or "random".
        trials: How many, at most.
        objective: "knn" or "retrieval"; by default kNN if there are labels.
    """
    base = config.replace(holdout=config.training.holdout or 1_000)
    if all(getattr(base.training, name) is None for name in BUDGETS):
        base = base.replace(minutes=_DEFAULT_MINUTES)
    hyperparameters = _declare(space, base)
    if (workers := Workers(base.run)).count > 1:
        raise UserError("a search runs on one machine; unset TF_CONFIG")
    plan = make_plan(base, load_dataset(base.data), workers.replicas)
    if len(plan.held_out) < 10:
        raise UserError("a search scores on a tenth of the images, so it needs at least 100")
    labelled = len(plan.held_out.catalog.labelled()) and len(plan.training.catalog.labelled())
    if objective == "knn" and not labelled:
        raise UserError("--objective knn needs labels; use --objective retrieval")
    objective = objective or ("knn" if labelled else "retrieval")

    with RunFolder(out).locked():
        terms = {"space": space, "algorithm": algorithm, "objective": objective}
        _bind(out, {**terms, **binding_settings(base), "data": plan.training.fingerprint()})
        oracle = _oracle(algorithm, objective, hyperparameters, base.training.seed)
        search = _Search(oracle, base, plan.held_out.sample(1_000).read(slice(None)), out, trials)
        search.search(verbose=0)

        finished = [trial for trial in oracle.trials.values() if trial.status == "COMPLETED"]
        rows = [
            {"trial": trial.trial_id, **read_json(out / f"trial-{trial.trial_id}" / "scores.json")}
            for trial in finished
        ]
        if not rows:
            raise UserError("every trial failed; see the warnings above, and change --vary")
        # A short trial's score says little about a full run, so the longest ones come first.
        rows.sort(key=lambda row: (row["budget_share"], row[objective]), reverse=True)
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
        "failed": sum(trial.status == "FAILED" for trial in oracle.trials.values()),
        "rank_correlation": None if math.isnan(agreement) else float(agreement),
        "best": str(out / "best.json"),
    }


class _Search(keras_tuner.Tuner):
    def __init__(self, oracle: Any, base: Config, held_out: Any, out: Path, trials: int) -> None:
        self.base, self.held_out, self.out = base, held_out, out
        tuner_config.DEBUG = False  # Else each failed trial prints a traceback.
        with redirect_stdout(None):  # It says there that it resumes, and stdout is for results.
            super().__init__(oracle, directory=str(out), project_name="oracle")
        # Set here, since Hyperband's constructor has no such argument.
        oracle.max_trials = trials

    def run_trial(self, trial: Any, **_: Any) -> dict[str, float]:
        try:
            scores = self._score(trial.trial_id, trial.hyperparameters.values)
        except Interrupted as stop:
            raise KeyboardInterrupt from stop
        except Exception as error:
            if is_disk_full(error) or not isinstance(error, UserError | tf.errors.OpError):
                # No fault of the settings, so the trial must run again later.
                raise keras_tuner.errors.FatalError(str(error)) from error
            logger.warning("trial %s failed: %s", trial.trial_id, error)
            raise keras_tuner.errors.FailedTrialError(str(error)) from error
        finally:
            keras.backend.clear_session()
        logger.info("Trial %s: %s", trial.trial_id, {k: round(v, 4) for k, v in scores.items()})
        return scores

    def _score(self, name: str, values: Mapping[str, Any]) -> dict[str, float]:
        folder = self.out / f"trial-{name}"
        chosen = {k: v for k, v in values.items() if not k.startswith("tuner/")}
        chosen = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in chosen.items()}
        # A promoted trial starts afresh: its schedule fitted itself to the shorter budget.
        share = values.get("tuner/epochs", _ROUND_UNITS) / _ROUND_UNITS
        kind = next(name for name in BUDGETS if getattr(self.base.training, name) is not None)
        amount = getattr(self.base.training, kind) * share
        budget = {kind: math.ceil(amount) if kind == "steps" else amount}
        places = {"run_dir": str(folder), "export_dir": str(folder / "export")}
        summary = train(self.base.replace(**chosen, **budget, **places)) or {}

        scores = {"retrieval": retrieval_score(load(summary["export"]).encode, self.held_out)}
        scores |= {k: v for k, v in summary["metrics"].items() if k in ("knn", "knn_untrained")}
        write_json(folder / "scores.json", {**scores, "budget_share": share, "settings": chosen})
        writer = tf.summary.create_file_writer(str(folder), filename_suffix=".scores")
        with writer.as_default(summary["steps"]):
            for key, score in scores.items():
                tf.summary.scalar(f"objective/{key}", score)
        writer.close()
        return scores


def _declare(space: Mapping[str, str], base: Config) -> Any:
    """Declares the space before the search: else Hyperband silently runs no trial."""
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


def _oracle(algorithm: str, objective: str, hyperparameters: Any, seed: int) -> Any:
    oracles = keras_tuner.oracles
    kinds = {
        "hyperband": (oracles.HyperbandOracle, {"max_epochs": _ROUND_UNITS, "factor": 3}),
        "bayesian": (oracles.BayesianOptimizationOracle, {"num_initial_points": 5}),
        "random": (oracles.RandomSearchOracle, {}),
    }
    kind, extra = choose(kinds, algorithm, "algorithm")
    return kind(
        keras_tuner.Objective(objective, "max"),
        hyperparameters=hyperparameters,
        seed=seed + 1,  # keras-tuner takes 0 for no seed.
        max_consecutive_failed_trials=1_000,
        **extra,
    )


def _bind(out: Path, terms: dict[str, Any]) -> None:
    """Records what the search is, and refuses to resume it as something else."""
    path = out / "search.json"
    old = read_json(path) if path.exists() else terms
    if changed := [name for name in old if old[name] != terms.get(name)]:
        raise UserError(f"{out} holds a search with another {changed[0]}; give a new --out")
    write_json(path, terms)
