import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.helpers import SHALLOW, pictures, relative_error
from tf_equivariant import Encoder, UserError, export, load
from tf_equivariant.methods import Supervised

SMALL = {"method": "ae", "hidden_sizes": (16,), "steps": 2, "batch_size": 8, "image_size": (8, 8)}


@pytest.mark.slow
def test_it_trains_on_floats_in_a_pipeline_and_leaves_no_files():
    y = np.arange(20) % 2
    x = (pictures(20, 8, 8) // 4 + 150 * y[:, None, None, None]) / 255
    pipeline = make_pipeline(Encoder(**SMALL), StandardScaler(), LogisticRegression())
    pipeline = clone(pipeline.set_params(encoder__steps=3)).fit(x, y)
    assert pipeline.score(x, y) == 1 and pipeline[0].model_.manifest.steps == 3
    assert len(pipeline[0].get_feature_names_out()) == pipeline[0].transform(x[:1]).shape[1]
    assert pipeline[0].model_.location.is_dir() and not list(Path().iterdir())


@pytest.mark.slow
def test_it_trains_on_files(shapes):
    files = np.array(sorted(map(str, shapes.glob("*/*"))))[::-3]
    encoder = Encoder(**SMALL)
    found = encoder.fit_transform(files)
    assert relative_error(found[:1], encoder.model_.encode([files[0]])) < 1e-5


def test_a_pickle_outlives_the_export(trained):
    shutil.copytree(trained("ae") / "export", "export")
    images, encoder = pictures(3, 20, 20), clone(Encoder(model := load("export")))
    with pytest.raises(NotFittedError):
        encoder.transform(images)
    stored = pickle.dumps(encoder.fit(images))
    shutil.rmtree("export")
    assert relative_error(pickle.loads(stored).transform(images), model.encode(images)) < 1e-5
    with pytest.raises(UserError, match="takes no steps"):
        Encoder(model, steps=3).fit(images)


@pytest.mark.slow
def test_a_model_from_keras_fit_is_exported():
    images, settings = pictures(24, 8, 8), {"backbone": "tiny", "classes": 2, **SHALLOW}
    model = Supervised((8, 8, 3), settings)
    model.compile(keras.optimizers.SGD(), run_eagerly=True)
    model.fit(images, np.arange(24) % 2, batch_size=12, verbose=0)
    found = load(export(model, "export", class_names=["a", "b"]))
    assert relative_error(found.encode(images), model(images)) < 1e-5
    assert (found.manifest.steps, found.manifest.description.class_names) == (2, ("a", "b"))
    assert "learning_rate" not in found.manifest.settings
    with pytest.raises(UserError, match="not Sequential"):
        export(keras.Sequential(), "export")
