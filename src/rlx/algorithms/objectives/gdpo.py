"""GDPO (arXiv:2510.08554): as ESPO, with the ELBO's integral over mask rates taken by Gaussian quadrature."""

from typing import Any

import numpy as np

from rlx.algorithms.interfaces import LossBatch, Response, loss_function
from rlx.algorithms.losses import TokenLosses, kl_estimate
from rlx.algorithms.objectives.elbo import noised, require_count, sequence_clip
from rlx.models.views import View


def masking(response: Response, rng: np.random.Generator, *, nodes: int = 3) -> list[View]:
    require_count("nodes", nodes, most=100)
    points, weights = np.polynomial.legendre.leggauss(nodes)
    views, length = [], response.length
    for rate, weight in zip((points + 1) / 2, weights / 2, strict=True):
        # A short response must still hide something at the lowest rate.
        views.append(noised(response, rng.permutation(length)[: max(1, int(rate * length))], weight / rate))
    return views


@loss_function(pools_over="response")
def loss(batch: LossBatch, **settings: Any) -> TokenLosses:
    return sequence_clip(batch, divisor=batch.length, penalty=kl_estimate, **settings)
