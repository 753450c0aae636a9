"""The model in training as float32, outside any strategy, to measure and to export."""

import numpy as np
import tensorflow as tf

from tf_equivariant.data.dataset import Dataset
from tf_equivariant.evaluation.classifiers import fit_knn
from tf_equivariant.training.building import build_model
from tf_equivariant.training.run import Run


class Snapshot:
    """It is a copy only if the run's own model is not such a one."""

    def __init__(self, run: Run) -> None:
        self._live, self._untrained = run.model, run.untrained
        plain = run.workers.replicas == 1 and run.model.compute_dtype == "float32"
        self.model = run.model if plain else build_model(run.config, run.record.image)
        self.images = tf.TensorSpec([None, *run.record.image.shape], run.record.image.dtype)
        self._encode = tf.function(self.model.call, input_signature=[self.images], autograph=False)

    def take(self) -> None:
        """Copies the weights as they are now."""
        if self.model is not self._live:
            for ours, theirs in zip(self.model.weights, self._live.weights, strict=True):
                ours.assign(theirs.numpy())

    def rewind(self) -> None:
        """Goes back to the weights that the seed gives. The run cannot go on after this."""
        self.model.set_weights(self._untrained)

    def encode(self, dataset: Dataset) -> np.ndarray:
        """Returns features [N, D]."""
        return np.concatenate([self._encode(batch) for batch in dataset.batches()])

    def knn(self, voters: Dataset, queries: Dataset) -> float:
        """Returns the kNN accuracy; every image needs a label."""
        classifier = fit_knn(self.encode(voters), np.asarray(voters.catalog.labels))
        return float(classifier.score(self.encode(queries), queries.catalog.labels))
