"""Loads the sets of scientific images, and gives three scores of their features.

Each score takes features [N, D] and integer labels [N], and is an accuracy in percent.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler, normalize

from tf_equivariant.clustering.partition import find_partition
from tf_equivariant.core.storage import read_arrays, write_arrays
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.evaluation.feature_scores import SPACES, clustering_accuracy, fit_knn, k_means
from tf_equivariant.features.files import Features


class Scores(NamedTuple):
    knn: float
    few_shot: float
    clustering: float

    def __str__(self) -> str:
        return " / ".join(f"{each:.1f}" for each in self)


def score(features: np.ndarray, labels: np.ndarray, peer: bool = False) -> Scores:
    """Returns all three scores. Another tool's features, a `peer`'s, get `peer_clustering`."""
    grouped = (peer_clustering if peer else clustering)(features, labels)
    return Scores(knn(features, labels), few_shot(features, labels), grouped)


def knn(features: np.ndarray, labels: np.ndarray) -> float:
    """Cross-validates, in five folds, a vote of ten neighbours by standardised cosine distance."""
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(features, labels)
    found = [fit_knn(features[a], labels[a]).score(features[b], labels[b]) for a, b in folds]
    return 100 * float(np.mean(found))


def few_shot(features: np.ndarray, labels: np.ndarray) -> float:
    """Fits logistic regression to five images a class, and scores it on the rest, in ten draws."""
    features, random, found = StandardScaler().fit_transform(features), np.random.default_rng(0), []
    for _ in range(10):
        known = np.zeros(len(labels), bool)
        for label in np.unique(labels):
            known[random.permutation(np.flatnonzero(labels == label))[:5]] = True
        regression = LogisticRegression(max_iter=1_000).fit(features[known], labels[known])
        found.append(regression.score(features[~known], labels[~known]))
    return 100 * float(np.mean(found))


def clustering(features: np.ndarray, labels: np.ndarray) -> float:
    """Returns the ACC of the clusters that `cluster` finds, given the true number of classes."""
    unlabelled = Features(features.astype("f4"), Catalog(np.arange(len(labels)).astype(str)))
    partition = find_partition(unlabelled, len(np.unique(labels)), None, 0)[0]
    placement = partition.place(unlabelled.values)
    return 100 * clustering_accuracy(labels, placement.cluster)


def peer_clustering(features: np.ndarray, labels: np.ndarray) -> float:
    """Returns the better ACC of k-means and spectral clustering, on 64 principal components."""
    pca, count = PCA(min(64, *features.shape), random_state=0), len(np.unique(labels))
    points = normalize(pca.fit_transform(StandardScaler().fit_transform(features)))
    found = [k_means(space(points, count), count, 0) for space in SPACES.values()]
    return 100 * max(clustering_accuracy(labels, each) for each in found)


def untrained_features(run: Path) -> np.ndarray:
    """Returns the features [N, D] that a run's own encoder gave its images before the first step.

    Its data-dependent initialisation is done, so this is a stronger baseline than `--steps 0` for
    the pose-free method. A pretrained encoder that the run joins to its own is left out.
    """
    import tensorflow as tf

    from tf_equivariant.data.loading import load_dataset
    from tf_equivariant.training.building import build_model
    from tf_equivariant.training.run_folder import RunFolder

    record = RunFolder(run).record()
    dataset = load_dataset(record.config.data, record.image)
    model = build_model(record.config, record.image)
    model.adapt(dataset.sample(256).read(slice(None)))
    encode = tf.function(model.call, autograph=False, reduce_retracing=True)
    return np.concatenate([encode(batch) for batch in dataset.batches()])


def load_set(root: Path, name: str, out: Path) -> tuple[Path, np.ndarray, np.ndarray]:
    """Lays a set out under `out` as a user has it: flat, shuffled and unlabelled.

    The set is a folder `root/NAME` with a folder for each class, or a file `root/NAME.npz`.

    Returns:
        What to give as `--data`; the labels [N], in the order in which it is read; and bool [N],
        true for the third of the images that no setting was chosen on.
    """
    source = root / name if (root / name).is_dir() else root / f"{name}.npz"
    if source.is_dir():
        files = sorted(source.glob("*/*"))
        classes = np.array([file.parent.name for file in files])
    else:
        arrays = read_arrays(source)
        classes = arrays["labels"]
    order, data = np.random.default_rng(0).permutation(len(classes)), out / source.name
    if source.is_dir():
        data.mkdir(parents=True, exist_ok=True)
        for place, file in enumerate(files[row] for row in order):
            if not (link := data / f"{place:05d}{file.suffix}").is_symlink():
                link.symlink_to(file.resolve())
    elif not data.exists():
        write_arrays(data, {"images": arrays["images"][order]})
    return data, np.unique(classes, return_inverse=True)[1][order], order % 3 == 2
