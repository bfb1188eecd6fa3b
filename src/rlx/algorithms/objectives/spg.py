"""SPG (arXiv:2510.09541): raises a lower bound on good responses, and lowers an upper bound on bad ones."""

import math
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.advantages import centred
from rlx.algorithms.interfaces import Group, LossBatch, Response, loss_function
from rlx.algorithms.objectives.elbo import at_rate, require_count
from rlx.errors import require
from rlx.models.views import View


def advantage(group: Group) -> list[float]:
    """The loss is a mean over a response's tokens, so its length within the group weighs it again."""
    lengths = [len(completion.tokens) for completion in group.completions]
    return [a * n / fmean(lengths) for a, n in zip(centred(group.rewards, "mean"), lengths, strict=True)]


def masking(
    response: Response,
    rng: np.random.Generator,
    *,
    views: int = 2,
    context_rate: float = 0.15,
    score_later_blocks: bool = True,
) -> list[View]:
    """Each view is like a moment of decoding: one block is partly hidden, and all later ones wholly."""
    require_count("views", views)
    length = len(response.tokens)
    positions = np.arange(length)
    blocks, found = response.block(positions), []
    for block in np.resize(rng.permutation(blocks[-1] + 1), views):
        inside, later = positions[blocks == block], positions[blocks > block]
        earlier = at_rate(inside[0], context_rate, rng, "context_rate")
        part = rng.permutation(inside)[: rng.integers(1, len(inside) + 1)]
        scored = np.concatenate([earlier, part, later] if score_later_blocks else [earlier, part])
        hidden = np.concatenate([earlier, part, np.arange(inside[-1] + 1, response.canvas)])
        hidden_prompt = at_rate(len(response.prompt_ids), context_rate, rng, "context_rate")
        found.append(View(hidden, scored, length / len(scored), hidden_prompt))
    return found


@loss_function(pools_over="response")
def loss(batch: LossBatch, *, gamma: float = 1.5, omega: float = 0.5) -> Tensor:
    require(1 <= gamma < math.inf, "trainer.loss_options.gamma", gamma, "1 or more, or it is no upper bound")
    require(0 <= omega <= 1, "trainer.loss_options.omega", omega, "between 0 and 1")
    ones = torch.ones_like(batch.logprobs)
    share_of_view, share_of_position = 1 / batch.sum(ones, "view"), 1 / batch.sum(ones, "position")
    views, positions = batch.sum(share_of_view, "response"), batch.sum(share_of_position, "response")

    lower = batch.sum(share_of_view * batch.logprobs, "response") / views
    powers = batch.logsumexp(gamma * batch.logprobs + (batch.view_weight / views).log(), "position")
    upper = batch.sum(share_of_position * powers, "response") / positions / gamma
    return -batch.advantages * torch.where(batch.advantages > 0, lower, omega * upper + (1 - omega) * lower)
