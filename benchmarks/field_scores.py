"""Three scores of features against labels, and the sets of users' kinds of images.

Each score takes features [N, D] and integer labels [N], and is in percent.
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

# Where each set lies in the folder that they were unpacked to.
SETS = {name: name for name in ("plankton", "blood", "wafers", "flowers")} | {
    "jurkat": "jurkat.npz"
}


class Scores(NamedTuple):
    knn: float
    five_labels: float
    clustering: float

    def __str__(self) -> str:
        return " / ".join(f"{each:.1f}" for each in self)


def score(features: np.ndarray, labels: np.ndarray, peer: bool = False) -> Scores:
    """Returns all three. A `peer`'s features get `peer_clustering`."""
    grouped = (peer_clustering if peer else clustering)(features, labels)
    return Scores(knn(features, labels), five_labels(features, labels), grouped)


def knn(features: np.ndarray, labels: np.ndarray) -> float:
    """A vote of ten, by cosine, on standardised features; five stratified folds."""
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(features, labels)
    found = [fit_knn(features[a], labels[a]).score(features[b], labels[b]) for a, b in folds]
    return 100 * float(np.mean(found))


def five_labels(features: np.ndarray, labels: np.ndarray) -> float:
    """Logistic regression (C = 1) from five images a class, scored on the rest; ten draws."""
    features, random, found = StandardScaler().fit_transform(features), np.random.default_rng(0), []
    for _ in range(10):
        known = np.zeros(len(labels), bool)
        for label in np.unique(labels):
            known[random.permutation(np.flatnonzero(labels == label))[:5]] = True
        regression = LogisticRegression(max_iter=1_000).fit(features[known], labels[known])
        found.append(regression.score(features[~known], labels[~known]))
    return 100 * float(np.mean(found))


def clustering(features: np.ndarray, labels: np.ndarray) -> float:
    """ACC of the groups that `cluster` finds, given the true count."""
    unlabelled = Features(features.astype("f4"), Catalog(np.arange(len(labels)).astype(str)))
    partition = find_partition(unlabelled, len(np.unique(labels)), None, 0)[0]
    placement = partition.place(unlabelled.values)
    return 100 * clustering_accuracy(labels, placement.cluster)


def peer_clustering(features: np.ndarray, labels: np.ndarray) -> float:
    """The better ACC of k-means and spectral clustering, on 64 components at unit length."""
    pca, count = PCA(min(64, *features.shape), random_state=0), len(np.unique(labels))
    points = normalize(pca.fit_transform(StandardScaler().fit_transform(features)))
    found = [k_means(space(points, count), count, 0) for space in SPACES.values()]
    return 100 * max(clustering_accuracy(labels, each) for each in found)


def load_set(root: Path, name: str, out: Path) -> tuple[Path, np.ndarray, np.ndarray]:
    """Lays a set of `SETS` out under `out` as a user has it: flat, shuffled and unlabelled.

    Returns:
        What to give as `--data`; the labels [N], in the order in which it is read; and bool [N],
        true for the third of the images that no setting was chosen on.
    """
    source = root / SETS.get(name, name)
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
