"""The `suggest` job: which images to label next."""

from typing import Any

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

from tf_equivariant.core.errors import UserError, check_seed
from tf_equivariant.core.paths import Guard, PathLike
from tf_equivariant.features.files import Features, FeatureSource, feature_files
from tf_equivariant.features.neighbours import Index
from tf_equivariant.features.preprocessing import Space, sample_rows
from tf_equivariant.features.source_images import warn_of_changed_images
from tf_equivariant.features.tables import Labels, deliver, table_path, with_labels
from tf_equivariant.labelling.ensemble import fit_classifier

MOST_SUGGESTED = 2_000
_DIMENSIONS, _POOL = 128, 6_000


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
    """Chooses the images whose labels would teach `classify` most, the best first.

    Args:
        features: A feature file, what `embed` returned, or an array [N, D].
        out: A CSV of `id` and an empty `label`, to fill in.
        count: How many.
        labels: Those that there are so far, as `classify` takes them; or none.
        id_column: As for `classify`.
        label_column: As for `classify`.
        seed: Decides which 6,000 of a larger set are considered.

    Returns:
        "suggested" and "labelled", which are counts; and "out", or with no `out` the column "id".
    """
    check_seed(seed)
    if not 1 <= count <= MOST_SUGGESTED:
        raise UserError(f"--count must be from 1 to {MOST_SUGGESTED:,}, not {count}")
    out = table_path(out, Guard(*feature_files(features), labels))
    features = with_labels(features, labels, id_column, label_column)
    warn_of_changed_images(features)
    if not len(rows := rows_to_label(features, count, seed)):
        raise UserError("every image has a label already; `audit` looks for wrong ones")
    columns = {"id": features.catalog.ids[rows]}
    columns |= {"label": np.full(len(rows), "")} if out else {}
    summary = {"suggested": len(rows), "labelled": len(features.catalog.labelled())}
    return summary | deliver(columns, out)


def rows_to_label(features: Features, count: int, seed: int) -> np.ndarray:
    """Returns unlabelled rows, each like many images that are in doubt and like no labelled one.

    This is greedy facility location, with each image weighed by the classifier's doubt of it,
    and by the rarity of its likely class.
    """
    values, labels, known = features.values, features.catalog.labels, features.catalog.labelled()
    pool = np.setdiff1d(np.arange(len(values)), known)
    if not len(pool := pool[sample_rows(len(pool), _POOL, seed)]):
        return pool
    space = Space.of(values, _DIMENSIONS, seed)
    points = space.project(values[pool])
    doubt, cover = np.ones(len(pool), np.float32), np.zeros(len(pool), np.float32)
    if labels is not None and len(known):
        cover = np.exp(-np.square(Index(space.project(values[known])).nearest(points, 1)[0][:, 0]))
        if len(np.unique(labels[known])) > 1:
            probabilities = fit_classifier(values, known, labels[known]).probabilities(values[pool])
            second, first = np.sort(probabilities, 1)[:, -2:].T
            # Dividing by each class's share stops a common class from taking every suggestion.
            rarity = probabilities @ (1 / probabilities.mean(0).clip(1 / len(pool)))
            doubt = (1 - (first - second)) * rarity

    likeness = rbf_kernel(points, gamma=1)
    gains = np.array([(row - cover).clip(0) @ doubt for row in likeness])
    chosen = []
    for _ in range(min(count, len(pool))):
        # A gain can only fall, so one that is still the best when brought up to date is the best.
        while True:
            best = gains.argmax()
            gains[best] = (likeness[best] - cover).clip(0) @ doubt
            if gains[best] >= gains.max():
                break
        chosen.append(best)
        cover, gains[best] = np.maximum(cover, likeness[best]), -1
    return pool[chosen]
