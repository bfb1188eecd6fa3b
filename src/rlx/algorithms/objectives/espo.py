"""ESPO (arXiv:2512.03759): one clipped ratio for a whole response, from its ELBO on complementary masks."""

from typing import Any

import numpy as np

from rlx.algorithms.interfaces import LossBatch, Response, loss_function
from rlx.algorithms.losses import TokenLosses
from rlx.algorithms.objectives.elbo import noised, require_count, sequence_clip
from rlx.models.views import View


def masking(response: Response, rng: np.random.Generator, *, pairs: int = 2) -> list[View]:
    """An empty view needs no pass, and still counts in the mean."""
    require_count("pairs", pairs)
    length = response.length
    parts = [
        part for _ in range(pairs) for part in np.split(rng.permutation(length), [rng.integers(length + 1)])
    ]
    return [noised(response, part, (length + 1) / len(part) / len(parts)) for part in parts if len(part)]


@loss_function(pools_over="response")
def loss(batch: LossBatch, **settings: Any) -> TokenLosses:
    return sequence_clip(batch, divisor=batch.length, penalty=lambda x: x**2 / (2 * batch.length), **settings)
