"""EBPO (arXiv:2602.08676): a clipped ratio of block diffusion's ELBOs. One view noises every block."""

from typing import Any

import numpy as np

from rlx.algorithms.interfaces import LossBatch, Response, loss_function
from rlx.algorithms.losses import TokenLosses, kl_estimate
from rlx.algorithms.objectives.elbo import noised, require_count, sequence_clip
from rlx.models.views import View


def masking(response: Response, rng: np.random.Generator, *, views: int = 16) -> list[View]:
    """One random offset spreads the noise levels of all views and blocks evenly."""
    require_count("views", views)
    positions = np.arange(len(response.tokens))
    blocks = np.split(positions, np.flatnonzero(np.diff(response.block(positions))) + 1)
    cells = views * len(blocks)
    found = []
    for levels in ((rng.random() + np.arange(cells) / cells) % 1).reshape(views, -1):
        parts = [rng.permutation(own)[: int(u * len(own)) + 1] for own, u in zip(blocks, levels, strict=True)]
        counts = np.array([len(part) for part in parts])
        weights = np.array([len(own) for own in blocks]) / counts / views
        found.append(noised(response, np.concatenate(parts), weights.repeat(counts)))
    return found


@loss_function(pools_over="response")
def loss(batch: LossBatch, **settings: Any) -> TokenLosses:
    return sequence_clip(batch, divisor=1.0, penalty=kl_estimate, **settings)
