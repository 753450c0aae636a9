"""Figures 3 and 4 of the AEAE paper, from an export alone."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tf_equivariant.artifacts.model import Model
from tf_equivariant.data.dataset import Dataset
from tf_equivariant.geometry.affine import CODE_UNITS, IDENTITY, PARAMETER_NAMES
from tf_equivariant.paths import SOFTWARE
from tf_equivariant.pictures import grid
from tf_equivariant.storage import staged, write_json

_AXES = ("Rotation (°)", "Rightward (px)", "Downward (px)", "Scale", "Shear (°)")
_SWEEP = np.arange(-4, 5) / 10
_SWEPT_IMAGES = 4


def measure_equivariance(model: Model, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Writes `curves.png`, `sweeps.png` and `equivariance.json` in `out`; returns the last.

    For each parameter, "slope" is that of its unit's mean change against t(σ), ideally 1, and
    "error" is the mean of ‖f(Tx) − f(x) − t(σ)‖². The top-level "error" has all five active, and
    "error_if_invariant" is what an encoder that ignored the transformation would get.
    """
    trained = model.manifest.description.ranges
    ranges = [trained[name] for name in PARAMETER_NAMES]
    images = dataset.read(slice(None))

    def encode(changes: np.ndarray) -> np.ndarray:
        parameters = np.broadcast_to(changes + IDENTITY, (len(images), 5)).astype(np.float32)
        return model.run_prepared("encode_transformed", images, parameters=parameters)["features"]

    # Not the features, which may hold a pretrained encoder's too.
    codes = encode(np.zeros(5))

    def respond(changes: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the mean change of the pose [5], and the error, for σ = identity + changes."""
        difference = encode(changes) - codes
        pose = difference[:, -5:].mean(0)
        difference[:, -5:] -= changes / CODE_UNITS
        return pose, float(np.square(difference).sum(1).mean())

    curves = {}
    for unit, name in enumerate(PARAMETER_NAMES):
        changes = np.linspace(-1, 1, 9) * ranges[unit]
        poses, errors = zip(*(respond(change * np.eye(5)[unit]) for change in changes), strict=True)
        wanted, found = changes / CODE_UNITS[unit], np.array(poses)[:, unit]
        curves[name] = {
            "slope": float(np.polyfit(wanted, found, 1)[0]) if ranges[unit] else None,
            "error": float(np.mean(errors)),
            "values": (changes + IDENTITY[unit]).tolist(),
            "wanted": wanted.tolist(),
            "changes": found.tolist(),
            "errors": list(errors),
        }
    mixed = np.random.default_rng(0).uniform(-1, 1, (len(images), 5)) * ranges
    report = {
        "images": len(images),
        "error": respond(mixed)[1],
        "error_if_invariant": float(np.square(mixed / CODE_UNITS).sum(1).mean()),
        "parameters": curves,
    }
    swept = dataset.sample(_SWEPT_IMAGES).read(slice(None))
    for name, figure in {"curves": _curves(curves), "sweeps": _sweeps(model, swept)}.items():
        with staged(out / f"{name}.png") as partial:
            figure.savefig(partial, dpi=90, metadata={"Software": SOFTWARE})
    write_json(out / "equivariance.json", report)
    return report


def _curves(curves: dict[str, Any]) -> Figure:
    figure = Figure((12, 4.6), layout="constrained")
    axes = figure.subplots(2, 5, sharex="col", sharey="row")
    for (top, bottom), label, curve in zip(axes.T, _AXES, curves.values(), strict=True):
        top.plot(curve["values"], curve["wanted"], "--", color="grey", label="t(σ)")
        top.plot(curve["values"], curve["changes"], "o-", label="measured")
        top.set_title("not trained" if curve["slope"] is None else f"slope {curve['slope']:.2f}")
        bottom.plot(curve["values"], curve["errors"], "o-", color="C1")
        bottom.set(xlabel=label, title=f"mean error {curve['error']:.3f}")
    axes[0, 0].set_ylabel("Change of its unit")
    axes[0, 0].legend()
    axes[1, 0].set_ylabel("‖f(Tx) − f(x) − t(σ)‖²")
    return figure


def _sweeps(model: Model, images: np.ndarray) -> Figure:
    figure = Figure((12, 5.2), layout="constrained")
    titles = [*(label.split()[0] for label in _AXES), "All five"]
    panels = figure.subplots(1, 6, sharey=True)
    for axes, title, units in zip(panels, titles, [*np.eye(5), np.ones(5)], strict=True):
        moves = [np.tile(step * units * CODE_UNITS + IDENTITY, (len(images), 1)) for step in _SWEEP]
        rows = [model.run_prepared("transform", images, parameters=m)["images"] for m in moves]
        picture = grid([images, *rows])
        axes.imshow(picture)
        centres = (np.arange(len(rows) + 1) + 0.5) * len(picture) / (len(rows) + 1)
        axes.set(title=title, xticks=[], frame_on=False)
        axes.set_yticks(centres, ["Input", *(f"{step:+.1f}" if step else "0" for step in _SWEEP)])
    return figure
