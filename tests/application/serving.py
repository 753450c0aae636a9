"""A small clustered folder, and the application's process."""

import contextlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tifffile

from tests.helpers import blobs, python, save
from tf_equivariant import cluster
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.label_tables import LabelTable

NAMES = ["<b>x.png", '"><img src=x onerror=alert(1)>.png', "=1+1.png", "a,'b' & 猫.png", "deep.tif"]
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
KINDS = np.repeat(range(3), [230, 30, 10])
IDS = [*(f"{row}.png" for row in range(len(KINDS) - len(NAMES))), *NAMES]
VALUES = blobs(3 * len(IDS))[0][3 * np.arange(len(IDS)) + KINDS]


def write_project(path):
    """Writes `photos` of a colour for each kind, their features, and their clusters in `out`."""
    for name, kind in zip(IDS[:-1], KINDS, strict=False):
        save(path / "photos" / name, np.full((30, 40, 3), COLOURS[kind], np.uint8))
    ramp = np.arange(1_200, dtype=np.uint16).reshape(30, 40)
    tifffile.imwrite(
        path / "photos" / IDS[-1], np.dstack([ramp, 0 * ramp, 3 * ramp]), photometric="rgb"
    )
    np.savez(path / "f.npz", features=VALUES, ids=IDS)
    wells = ["<B3>" if kind == 1 else f"A{row % 12}" for row, kind in enumerate(KINDS)]
    write_csv(path / "m.csv", {"id": IDS, "well": wells, "depth": range(len(IDS), 0, -1)})
    cluster(path / "f.npz", path / "out", 3, data=path / "photos", metadata=path / "m.csv")


def on_disk(path="out/labels.csv"):
    """Returns the labels by id, as the verbs read them."""
    if len(Path(path).read_text("utf-8").splitlines()) < 2:
        return {}
    found, _ = LabelTable(Path(path), np.array(IDS, object)).given_labels()
    return {IDS[row]: label for row, label in found.items()}


@contextlib.contextmanager
def served(*flags, **environment):
    """Runs `label out`, and kills it afterwards."""
    command = python("-m", "tf_equivariant", "label", "out", *flags)
    env = os.environ | environment
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield SimpleNamespace(
                url=url, port=int(url.split(":")[2].split("/")[0]), process=process
            )
        finally:
            process.kill()
