"""The `suggest` verb: active learning by greedy facility location.

A suggested image is similar to many unlabelled images that no labelled one covers yet. Each of
those is weighted by the inverse of the density around it, so that small groups which have no label
yet count too, and by the classifier's uncertainty (one minus its margin) and the rarity of its
likely class. The objective is submodular, so the lazy greedy algorithm (Minoux, 1978) applies.
"""

from typing import Any

import numpy as np

from tf_equivariant.core.errors import UserError, check_seed
from tf_equivariant.core.paths import Guard, PathLike
from tf_equivariant.features.files import Features, FeatureSource, feature_files
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import Space, sample_rows
from tf_equivariant.features.source_images import warn_of_changed_images
from tf_equivariant.features.tables import Labels, table_path, with_labels, write_or_return
from tf_equivariant.labelling.ensemble import fit_classifier
from tf_equivariant.labelling.laprls import gaussian_kernel

# The candidates are a sample of this many images, since their similarities take quadratic memory.
_POOL_SIZE = 6_000
# The most suggestions at once. It is well below the pool's size, so that there is a choice.
_MAX_COUNT = 2_000
# Images are compared on this many principal components, as in the classifier's kernel.
_DIMENSIONS = 128
# The similarity is exp(−this · distance²). A lower value covers only the commonest kinds, and a
# higher one makes every image stand for itself alone.
_GAMMA = 2.0
# This is added to the uncertainty, so that more members of a rare class are sought even when the
# classifier is sure of them.
_UNCERTAINTY_FLOOR = 0.1


def suggest(
    features: FeatureSource,
    out: PathLike | None = None,
    *,
    count: int = 50,
    labels: Labels | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Chooses the images whose labels would help `classify` most (active learning), best first.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D].
        out: A CSV of `id` and an empty `label`, to fill in.
        count: How many images to suggest.
        labels: The labels so far, if there are any, as `classify` takes them; or "none", to ignore
            the features' own.
        id_column: As for `classify`.
        label_column: As for `classify`.
        seed: The random seed that samples 6,000 candidates from a larger set.

    Returns:
        "suggested" and "labelled", which are counts; "regions", as `cluster` gives it; and "out",
        or with no `out` the column "id".

    Example:
        >>> import numpy as np
        >>> features = np.array([[0.0, 0.0], [0.0, 0.1], [5.0, 5.0]])
        >>> suggest(features, count=1, labels=["cat", None, None])["id"].tolist()
        ['2']
    """
    check_seed(seed)
    if not 1 <= count <= _MAX_COUNT:
        raise UserError(f"--count must be from 1 to {_MAX_COUNT:,}, not {count}")
    out = table_path(out, Guard(*feature_files(features), labels))
    is_afresh = isinstance(labels, str) and labels == "none"
    features = with_labels(features, {} if is_afresh else labels, id_column, label_column)
    warn_of_changed_images(features)
    if not len(rows := rows_to_label(features, count, seed)):
        raise UserError(
            "every image has a label already; `audit` looks for wrong ones, and --labels none "
            "starts afresh"
        )
    columns = {"id": features.catalog.ids[rows]}
    columns |= {"label": np.full(len(rows), "")} if out else {}
    summary: dict[str, Any] = {"suggested": len(rows), "labelled": len(features.catalog.labelled())}
    summary |= {"regions": features.catalog.region_counts()}
    return summary | write_or_return(columns, out, features.catalog, rows)


def rows_to_label(features: Features, count: int, seed: int) -> np.ndarray:
    """Returns up to `count` unlabelled rows, in the order in which they should be labelled."""
    values, labels, known = features.values, features.catalog.labels, features.catalog.labelled()
    pool = np.setdiff1d(np.arange(len(values)), known)
    if not len(pool := pool[sample_rows(len(pool), _POOL_SIZE, seed)]):
        return pool
    space, probabilities = Space.fit(values, _DIMENSIONS, seed), None
    if labels is not None and len(np.unique(labels[known])) > 1:
        probabilities = fit_classifier(values, known, labels[known]).probabilities(values[pool])
    points = space.project(values[pool])
    labelled = space.project(values[known]) if len(known) else points[:0]
    return pool[most_useful(points, labelled, probabilities, count)]


def most_useful(
    points: np.ndarray, labelled: np.ndarray, probabilities: np.ndarray | None, count: int
) -> np.ndarray:
    """Returns the indices of up to `count` of the candidate points [n, d], the most useful first.

    `labelled` are points [m, d] too. `probabilities` [n, K] are a classifier's, if there is one.
    """
    similarity = gaussian_kernel(points, points, _GAMMA)
    weights, coverage = 1 / similarity.sum(1), np.zeros(len(points), np.float32)
    if len(labelled) and len(points):
        coverage = np.exp(-_GAMMA * np.square(Index(labelled).nearest(points, 1)[0][:, 0]))
    if probabilities is not None:
        second, first = np.sort(probabilities, 1)[:, -2:].T
        # Dividing by each class's share stops a common class from taking every suggestion.
        rarity = probabilities @ (1 / probabilities.mean(0).clip(1 / len(points)))
        weights *= (_UNCERTAINTY_FLOOR + 1 - (first - second)) * rarity

    gains = np.array([(row - coverage).clip(0) @ weights for row in similarity])
    chosen = []
    for _ in range(min(count, len(points))):
        # A gain can only fall, so one that is still the best when brought up to date is the best.
        while True:
            best = gains.argmax()
            gains[best] = (similarity[best] - coverage).clip(0) @ weights
            if gains[best] >= gains.max():
                break
        chosen.append(best)
        coverage, gains[best] = np.maximum(coverage, similarity[best]), -1
    return np.array(chosen, int)
