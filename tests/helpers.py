"""What several test files share."""

import contextlib
import csv
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, map_coordinates
from tensorflow.core.protobuf import saved_model_pb2

from tf_equivariant import commands
from tf_equivariant.commands import train
from tf_equivariant.recipes import preset_config
from tf_equivariant.training.checkpoints import latest_checkpoint
from tf_equivariant.training.loop import fit
from tf_equivariant.training.run import open_run

ROOT = Path(__file__).parent.parent
SMALL_NETWORK = {"hidden_sizes": (32, 16)}
SHALLOW = {"last_block": "block1", "feature_layers": ["block1"]}


def shared(name):
    """Returns real data kept beside the checkout, or skips the test."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the real data ../shared/{name} is absent")
    return path


def tiny(method, folder, preset="fast", **changes):
    settings = {
        "batch_size": 8,
        "precision": "float32",
        "run_dir": str(folder / "run"),
        "export_dir": str(folder / "export"),
        **({} if {"epochs", "minutes"} & changes.keys() else {"steps": 3}),
    }
    config = preset_config(method, preset)
    small = {
        **SMALL_NETWORK,
        "patch_size": 64,
        "network_width": 4,
        "image_size": None,
    }
    if config.data.fit == "crop":
        small["fit"] = None
    small = {name: value for name, value in small.items() if name in config.flat()}
    return config.replace(**settings | small | changes)


def cut_short(method, preset="fast"):
    """Returns settings that keep every kind of layer and term, in a graph half as large."""
    short = {"last_block": "block2", "feature_layers": ["block2"], "crops": 2}
    return {k: v for k, v in short.items() if k in preset_config(method, preset).flat()}


def fitted(config, after_step=None):
    """Trains with no monitor, export or score, and returns the run."""
    watcher = after_step and SimpleNamespace(watching=contextlib.nullcontext, after_step=after_step)
    with open_run(config) as run:
        fit(run, watcher)
    return run


def stop_at(step):
    """Returns an `after_step` that ends the run as a kill would."""

    def after_step(position, figures):
        if position.step == step:
            raise SystemExit

    return after_step


def stored_weights(run="run"):
    arrays = latest_checkpoint(Path(run, "checkpoints")).arrays
    return np.concatenate([x.ravel() for name, x in arrays.items() if name.startswith("model/")])


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def picture(height=48, width=64, seed=0):
    """Returns smooth uint8 [H, W, 3] with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def texture(height, width, seed=0):
    """Returns uint8 [H, W, 3] with detail at every scale, as a photograph has."""
    noise = np.random.default_rng(seed).normal(size=(height, width))
    levels = sum(scale * gaussian_filter(noise, scale) for scale in (1.5, 3, 6, 12))
    return (
        (128 + 35 * levels[..., None] / levels.std() * [1, 0.9, 0.8]).clip(0, 255).astype(np.uint8)
    )


def filmed(scene, matrix, size):
    """Returns a float frame of the middle of [H, W, C]; `matrix` takes it to the unmoved frame."""
    rows, columns = np.indices(size)
    x, y, depth = np.tensordot(matrix, [columns, rows, np.ones(size)], 1)
    places = [y / depth + scene.shape[0] // 4, x / depth + scene.shape[1] // 5]
    planes = np.float64(scene).transpose(2, 0, 1)
    return np.dstack([map_coordinates(plane, places, mode="mirror") for plane in planes])


def corner_gap(found, true, size):
    """Returns how far apart two matrices put a corner of an image, at most."""
    corners = np.array([[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]]) * [size[1], size[0], 1]
    first, second = (corners @ np.transpose(matrix) for matrix in (found, true))
    return np.abs(first[:, :2] / first[:, 2:] - second[:, :2] / second[:, 2:]).max()


def pictures(count, height, width, channels=3):
    def one(seed):
        return np.dstack(
            [picture(height, width, seed + 1_000 * n) for n in range(-(-channels // 3))]
        )

    return np.stack([one(seed)[..., :channels] for seed in range(count)])


def save(path, pixels, *args, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, *args, **options)
    return path


def write_shapes(folder, each=20):
    random = np.random.default_rng(0)
    for name, colour in {"disc": "red", "bar": "navy", "wedge": "green"}.items():
        for index in range(each):
            image = Image.new("RGB", (40, 40), tuple(random.integers(200, 256, 3)))
            draw, (x, y) = ImageDraw.Draw(image), random.uniform(2, 10, 2)
            if name == "disc":
                draw.ellipse([x, y, x + 28, y + 28], colour)
            elif name == "bar":
                draw.rectangle([x + 8, y, x + 18, y + 30], colour)
            else:
                draw.polygon([x, y, x + 30, y, x, y + 30], colour)
            size = tuple(random.integers(30, 50, 2))
            save(folder / name / f"{name}{index:02d}.png", image.resize(size))
    return folder


def blobs(count=90, width=8, classes=3):
    """Returns features [count, width] in well separated classes, and their labels."""
    random, labels = np.random.default_rng(0), np.arange(count) % classes
    centres = 10 * random.normal(size=(classes, width))
    return (centres[labels] + random.normal(size=(count, width))).astype(np.float32), labels


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def relative_error(found, wanted):
    return float(np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted))


def python(*words):
    return [sys.executable, *map(str, words)]


def run_listing_imports(*words, **environment):
    """Returns Python's finished process, and its modules in the order that their imports ended."""
    command = python("-X", "importtime", *words)
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    return done, [line.split("|")[-1].strip() for line in done.stderr.splitlines()]


def run_in_cpp(version, calls):
    graph = saved_model_pb2.SavedModel.FromString((version / "saved_model.pb").read_bytes())
    jobs = []
    for signature, inputs in calls:
        known = graph.meta_graphs[0].signature_def[signature]
        assert inputs.keys() == known.inputs.keys()
        feeds = {known.inputs[name].name: values for name, values in inputs.items()}
        jobs.append((feeds, {name: tensor.name for name, tensor in known.outputs.items()}))
    command = python("-I", ROOT / "tests/exports/cpp_loader.py", Path(tf.__file__).parent, version)
    done = subprocess.run(command, input=pickle.dumps(jobs), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def cli(program, *words):
    """Runs a verb, or "trainers.NAME", in this process; returns the status, stdout and stderr."""
    words, out, err, status = list(map(str, words)), io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            if program == "trainers.tune":
                train.tuner_main(None, words)
            elif program.startswith("trainers."):
                train.trainer_main(program.removeprefix("trainers."), None, words)
            else:
                commands.main([program, *words])
        except SystemExit as end:
            status = end.code
    return status, out.getvalue(), err.getvalue()


def result(*words):
    status, out, err = cli(*words, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(*words):
    """Returns the one line with which a command is refused."""
    status, out, err = cli(*words)
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    return err
