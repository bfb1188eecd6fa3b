"""diffu-GRPO (d1, arXiv:2504.12216): GRPO's loss, with every token scored in one pass over a blank canvas."""

import numpy as np

from rlx.algorithms.interfaces import Response
from rlx.algorithms.objectives.elbo import at_rate
from rlx.models.views import View


def masking(response: Response, rng: np.random.Generator, *, prompt_rate: float = 0.15) -> list[View]:
    hidden_prompt = at_rate(len(response.prompt_ids), prompt_rate, rng, "prompt_rate")
    canvas = range(response.canvas)
    return [View(canvas, range(len(response.tokens)), hidden_prompt=hidden_prompt)]
