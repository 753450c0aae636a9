import json
from pathlib import Path

import numpy as np

from tests.helpers import SHALLOW, fitted, pictures, tiny
from tf_equivariant.training.run import open_run


def test_labels_are_held_out_in_proportion_and_an_older_run_keeps_its_images(tmp_path):
    labels = np.repeat(range(4), [60, 30, 9, 1])
    np.savez("set.npz", images=pictures(100, 8, 8), labels=labels)
    config = tiny("supervised", tmp_path, data="set.npz", backbone="tiny", steps=1, **SHALLOW)
    assert np.bincount(fitted(config).plan.held_out.catalog.labels).tolist() == [6, 3, 1]

    record = json.loads(Path("run/config.json").read_text())
    assert record.pop("stratified")
    Path("run/config.json").write_text(json.dumps(record))
    with open_run(config) as run:
        assert (run.plan.held_out.rows == np.random.RandomState(0).permutation(100)[:10]).all()
