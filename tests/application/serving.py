"""A small clustered folder, a client of the application, and its process."""

import contextlib
import io
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tifffile
from PIL import Image

from tests.helpers import blobs, python, save
from tf_equivariant import cluster
from tf_equivariant.application.project import Project
from tf_equivariant.application.routes import Gate, make_app
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.label_tables import LabelTable
from tf_equivariant.labelling.history import new_key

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


class Client:
    def __init__(self, folder="out", **options):
        self.project, self.gate = Project(Path(folder), **options), Gate()
        self.http = make_app(self.project, self.gate).test_client()
        self.query = {"token": self.gate.token, "edition": self.project.edition.key}

    def get(self, path, headers=None, **query):
        return self.http.get(path, query_string=self.query | query, headers=headers)

    def post(self, kind, **fields):
        body = {"kind": kind, "key": new_key(), **fields}
        return self.http.post("/changes", query_string=self.query, json=body)

    def label(self, ids, label, source="selection", **fields):
        return self.post("label", ids=ids, label=label, source=source, **fields)

    def picture(self, path, **query):
        return np.asarray(Image.open(io.BytesIO(self.get(path, **query).data)))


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
