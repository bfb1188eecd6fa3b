"""AGRPO (arXiv:2510.04019): GRPO over decoding steps, of which a random sample is replayed."""

from dataclasses import replace

import numpy as np

from rlx.algorithms.interfaces import Response
from rlx.algorithms.objectives.elbo import require_count
from rlx.errors import require_choice
from rlx.models.views import View, trace_views
from rlx.trajectory import Completion


def masking(
    response: Response, rng: np.random.Generator, *, draws: int = 24, prefer: str = "surprisal"
) -> list[View]:
    """The weights make the sum over the drawn steps an unbiased estimate of the mean over all steps."""
    require_count("draws", draws)
    require_choice("trainer.masking_options.prefer", prefer, ("surprisal", "none"))
    written = Completion(
        tokens=response.tokens,
        step_map=response.step_map,
        tail_tokens=response.tail_tokens,
        tail_step_map=response.tail_step_map,
    )
    steps = trace_views(response.family, len(response.prompt_ids), written, response.decoding)
    odds = np.ones(len(steps))
    if prefer == "surprisal":
        odds = np.array([1e-8 - sum(response.logprobs[at] for at in step.scored) for step in steps])
    chances = odds / odds.sum()
    # One point in each of `draws` equal cells. A step that is drawn twice is replayed once.
    drawn = np.cumsum(chances)[:-1].searchsorted((np.arange(draws) + rng.random(draws)) / draws, side="right")
    return [
        replace(steps[step], weight=times / (draws * len(steps) * chances[step]))
        for step, times in zip(*np.unique(drawn, return_counts=True), strict=True)
    ]
