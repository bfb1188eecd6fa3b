"""VRPO (arXiv:2505.19223): the ELBO that DPO compares, with one mask at each of several noise levels."""

import numpy as np

from rlx.algorithms.interfaces import Response
from rlx.algorithms.objectives.elbo import require_count
from rlx.models.views import View


def masking(response: Response, rng: np.random.Generator, *, views: int = 8) -> list[View]:
    """Each view's count is uniform on 1..length, and together they are spread evenly."""
    require_count("views", views)
    length = len(response.tokens)
    counts = ((rng.random() + np.arange(views) / views) % 1 * length).astype(int) + 1
    parts = [rng.permutation(length)[:count] for count in counts]
    return [View(part, part, length / len(part) / views, tail=()) for part in parts]
