"""JustGRPO (arXiv:2601.15165): a diffusion model that decodes from left to right has an exact likelihood."""

import numpy as np

from rlx.algorithms.interfaces import Response
from rlx.models.views import View


def masking(response: Response, rng: np.random.Generator) -> list[View]:
    end = response.canvas
    return [View(range(position, end), [position]) for position in range(len(response.tokens))]
