import dataclasses

import numpy as np
import pytest

from tf_equivariant import UserError, cluster
from tf_equivariant.features.files import read_features
from tf_equivariant.features.preprocessing import distinct_rows

RANDOM = np.random.default_rng(0)
KINDS = RANDOM.integers(0, 7, 40)
ROUNDING = RANDOM.normal(0, 2e-7, (40, 300))
ROWS = RANDOM.normal(size=(7, 300))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_rows_that_differ_only_by_rounding_are_one(scale):
    first, groups = distinct_rows(np.float32(scale * (ROWS[KINDS] + ROUNDING)))
    assert first.tolist() == sorted(np.unique(KINDS, return_index=True)[1])
    assert (KINDS[first][groups] == KINDS).all()


def test_copies_of_one_image_are_not_divided_into_clusters():
    copies = read_features(np.float32(ROUNDING))  # Whitening has taken their mean away.
    for features in ROWS[0] + ROUNDING, dataclasses.replace(copies, digests=np.ones(40, np.uint64)):
        with pytest.raises(UserError, match="all the images have the same features"):
            cluster(features)
    found = cluster(ROWS[KINDS % 2] + ROUNDING)
    assert found["clusters"] == 2 and len(set(zip(found["cluster"], KINDS % 2, strict=True))) == 2
    with pytest.raises(UserError, match="there are 2; give fewer"):
        cluster(ROWS[KINDS % 2] + ROUNDING, clusters=3)
