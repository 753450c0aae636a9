import numpy as np
from scipy.special import logsumexp

from tf_equivariant.losses import contrastive_loss


def test_contrastive_loss_equals_a_plain_nt_xent():
    views = np.random.default_rng(0).normal(size=(10, 4))
    units = views / np.linalg.norm(views, axis=1, keepdims=True)
    logits = units @ units.T / 0.3
    each = [logsumexp(np.delete(row, i)) - row[(i + 5) % 10] for i, row in enumerate(logits)]
    wanted = np.reshape(each, (2, 5)).mean(0)
    np.testing.assert_allclose(contrastive_loss(views[:5], views[5:], 0.3), wanted, rtol=1e-5)
