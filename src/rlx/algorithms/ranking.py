"""The one pairwise loss, -mean log sigmoid(beta x margin), with which DPO and the reward model both learn.

A pair's margin is the sum over learners of the winner's score less the loser's. The loss is no sum over
responses, which may lie in different passes, ranks and models. So a pass without gradient finds its slope in
each margin, and a second pass differentiates the scores, weighted by that slope.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.replay import Prompted, replayed
from rlx.sampling.decoding import Decoding
from rlx.training.examples import Example, Viewed
from rlx.training.loop import Metrics, StepLoop
from rlx.training.scorer import Scorer
from rlx.training.snapshots import PER_TOKEN
from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Learner:
    trainer: Trainer
    decoding: Decoding
    # From a pair's number to its winner and its loser.
    sides: Callable[[int], tuple[Prompted, Prompted]]
    # Decoding steps that are replayed as one.
    shrink: int = 1
    # From some responses and a seed to their views, in place of the steps that wrote them.
    views: Callable[[Sequence[Prompted], int], Iterable[Viewed]] | None = None
    # A frozen model whose scores are subtracted.
    reference: Scorer | None = None


def learn_ranking(
    learners: Sequence[Learner], batches: Sequence[Sequence[int]], beta: float, loop: StepLoop
) -> Metrics:
    """Collective. Each learner takes a step on each batch of pair numbers."""
    if not batches and learners[0].trainer.world.leads:
        log.warning("No learning signal: there are no pairs of unequal responses. No step is taken.")
    loop.expect([len(learners), *map(len, batches)])
    for batch in loop.scheduled(batches, [each.trainer for each in learners]):
        loop.record(_step(learners, batch, beta))
    pairs = sum(map(len, batches))
    means = {
        name: total / (len(batches) if name.endswith("grad_norm") else pairs)
        for name, total in loop.totals.items()
    }
    return {"loss": 0.0, "grad_norm": 0.0} | means | {"steps": float(len(batches)), "pairs": float(pairs)}


def response_scores(model: Scorer, examples: Sequence[Example], decoding: Decoding, count: int) -> Tensor:
    """Collective. For each of `count` responses, its scored tokens' weighted sum, alike on every rank."""
    found, scores = model.score(examples, decoding), torch.zeros(count, dtype=torch.float64)
    for example in examples:
        scores[example.response] += (example.view_weights * found[example.index]).sum(dtype=np.float64)
    return scores


def _step(learners: Sequence[Learner], batch: Sequence[int], beta: float) -> dict[str, float]:
    """Returns gradient norms, and the other metrics' sums over the pairs."""
    measured, margins, sums = [], torch.zeros(len(batch), dtype=torch.float64), {}
    for place, learner in enumerate(learners):
        # Winners are the even responses.
        responses = [side for number in batch for side in learner.sides(number)]
        if learner.views:
            examples = learner.trainer.measure(learner.views(responses, batch[0]), learner.decoding)
        else:
            examples = replayed(learner.trainer, responses, learner.decoding, learner.shrink)
        measured.append(examples)
        scores = response_scores(learner.trainer, examples, learner.decoding, len(responses))
        sums[f"{place}/winner_logprob"], sums[f"{place}/loser_logprob"] = scores.view(-1, 2).sum(0).tolist()
        if learner.reference:
            scores -= response_scores(learner.reference, examples, learner.decoding, len(responses))
        own = beta * (scores[::2] - scores[1::2])
        sums[f"{place}/margin"] = own.sum().item()
        margins += own

    slopes = -beta * torch.sigmoid(-margins) / len(batch)
    weights = torch.stack([slopes, -slopes], dim=1).flatten().tolist()
    norms, entropies = [], []
    for learner, examples in zip(learners, measured, strict=True):
        own_slopes = {each.index: each.view_weights * weights[each.response] for each in examples}
        taken = learner.trainer.step_along(examples, learner.decoding, own_slopes)
        norms.append(taken["grad_norm"])
        # A reward model has none.
        if PER_TOKEN + "entropy" in taken:
            entropies.append(taken[PER_TOKEN + "entropy"] / taken["tokens"])
    if entropies:
        sums["entropy"] = fmean(entropies) * len(batch)
    return {
        "loss": -torch.nn.functional.logsigmoid(margins).sum().item(),
        "grad_norm": math.hypot(*norms),
        "margin": margins.sum().item(),
        # A tie, as at the first step from a reference, is half right.
        "preference_accuracy": ((margins.sign() + 1) / 2).sum().item(),
        **sums,
        **{f"{place}/grad_norm": norm for place, norm in enumerate(norms)},
    }
