"""wd1 (arXiv:2507.08838): weighted likelihood in diffu-GRPO's view, with no ratio and no reference."""

import math

import torch
from torch import Tensor

from rlx.algorithms.interfaces import Group, LossBatch, loss_function
from rlx.errors import require


def advantage(group: Group, *, psi: float = 1.0) -> list[float]:
    """A softmax is the same whatever is subtracted, so the rewards need no baseline."""
    require(0 < psi < math.inf, "trainer.advantage_options.psi", psi, "a finite number above 0")
    scaled = psi * torch.tensor(group.rewards, dtype=torch.float64)
    return (scaled.softmax(0) - (-scaled).softmax(0)).tolist()


@loss_function(pools_over="token")
def loss(batch: LossBatch) -> Tensor:
    return -batch.view_weight * batch.advantages * batch.logprobs
