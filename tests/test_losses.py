from itertools import permutations

import numpy as np
import pytest
from scipy.special import logsumexp

from tf_equivariant.losses import contrastive_loss


def test_contrastive_loss_equals_a_reference_nt_xent():
    views = np.random.default_rng(0).normal(size=(10, 4))
    units = views / np.linalg.norm(views, axis=1, keepdims=True)
    logits = units @ units.T / 0.3
    each = [logsumexp(np.delete(row, i)) - row[(i + 5) % 10] for i, row in enumerate(logits)]
    wanted = np.reshape(each, (2, 5)).mean(0)
    found = contrastive_loss(np.stack([views[:5], views[5:]], 1), 0.3)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_further_views_of_an_image_are_not_its_negatives():
    units = np.random.default_rng(0).normal(size=(5, 3, 4))
    units /= np.linalg.norm(units, axis=2, keepdims=True)
    negatives = units[1:].reshape(-1, 4)
    each = [logsumexp([a @ b, *negatives @ a]) - a @ b for a, b in permutations(units[0], 2)]
    assert float(contrastive_loss(units, 1.0)[0]) == pytest.approx(np.mean(each), rel=1e-5)
