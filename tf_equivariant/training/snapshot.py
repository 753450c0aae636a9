"""A float32 copy of the model in training, outside the strategy, to measure and to export."""

import numpy as np
import tensorflow as tf

from tf_equivariant.data.dataset import Dataset
from tf_equivariant.evaluation.classifiers import fit_knn
from tf_equivariant.training.building import build_model
from tf_equivariant.training.run import Run


class Snapshot:
    def __init__(self, run: Run) -> None:
        self._live = run.model
        self.model = build_model(run.config, run.record.image)
        self._untrained = self.model.get_weights()
        self.images = tf.TensorSpec([None, *run.record.image.shape], run.record.image.dtype)
        self._encode = tf.function(self.model.call, input_signature=[self.images], autograph=False)

    def take(self) -> None:
        """Copies the weights as they are now."""
        self.model.set_weights(self._live.get_weights())

    def rewind(self) -> None:
        """Goes back to the weights that the seed gives."""
        self.model.set_weights(self._untrained)

    def encode(self, dataset: Dataset) -> np.ndarray:
        """Returns features [N, D]."""
        return np.concatenate([self._encode(batch) for batch in dataset.batches()])

    def knn(self, voters: Dataset, queries: Dataset) -> float:
        """Returns the kNN accuracy; every image needs a label."""
        classifier = fit_knn(self.encode(voters), np.asarray(voters.catalog.labels))
        return float(classifier.score(self.encode(queries), queries.catalog.labels))
