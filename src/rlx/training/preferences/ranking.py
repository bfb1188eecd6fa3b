"""The one pairwise loss, -mean log sigmoid(beta x margin), with which DPO and the reward model both learn.

A pair's margin is the sum over learners of the winner's score less the loser's. The loss is no sum over
responses, which may lie in different passes, ranks and models. So a pass without gradient finds its slope in
each margin, and a second pass differentiates the scores, weighted by that slope.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.traces import Replay
from rlx.sampling.decoding import Decoding
from rlx.training.batching import Example
from rlx.training.epoch import Progress
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion

log = logging.getLogger(__name__)

Response = tuple[list[int], Completion]


@dataclass(frozen=True, kw_only=True)
class Learner:
    trainer: Trainer
    decoding: Decoding
    replay: Replay
    # From a pair's number to its winner and its loser.
    sides: Callable[[int], tuple[Response, Response]]
    # A frozen model whose scores are subtracted.
    reference: Scorer | None = None


def learn_ranking(
    learners: Sequence[Learner],
    batches: Sequence[Sequence[int]],
    beta: float,
    resume: dict[str, Any] | None,
) -> Iterator[Progress]:
    """Collective. Each learner takes a step on each batch of pair numbers. Yields once all have taken it."""
    sizes = [len(batch) for batch in batches]
    plan = [len(learners), len(sizes), sum(sizes)]
    if resume and resume["plan"] != plan:
        raise RlxError("The saved progress belongs to other pairs or settings. Start the epoch again.")
    done, totals = (resume["step"], resume["totals"]) if resume else (0, {})

    def report() -> Progress:
        pairs = sum(sizes[:done])
        metrics = {"loss": 0.0, "grad_norm": 0.0, "steps": float(done), "pairs": float(pairs)}
        for name, total in totals.items():
            metrics[name] = total / (done if name.endswith("grad_norm") else pairs)
        snapshot = {"plan": plan, "step": done, "totals": totals}
        return Progress(done, len(batches), metrics, snapshot.copy)

    if not batches and learners[0].trainer.world.leads:
        log.warning("No learning signal: there are no pairs of unequal responses. No step is taken.")
    if done == len(batches):
        yield report()
    for batch in batches[done:]:
        sums = _step(learners, batch, beta)
        totals = {name: totals.get(name, 0.0) + value for name, value in sums.items()}
        done += 1
        yield report()


def response_scores(model: Scorer, examples: Sequence[Example], decoding: Decoding, count: int) -> Tensor:
    """Collective. For each of `count` responses, the sum over its scored tokens, alike on every rank."""
    mine = {index: part.double().sum().item() for index, part in model.logprobs(examples, decoding).items()}
    found = {index: total for share in model.world.gather(mine) for index, total in share.items()}
    scores = [0.0] * count
    for example in examples:
        scores[example.response] += found[example.index]
    return torch.tensor(scores, dtype=torch.float64)


def _step(learners: Sequence[Learner], batch: Sequence[int], beta: float) -> dict[str, float]:
    """Returns gradient norms, and the other metrics' sums over the pairs."""
    measured, margins, sums = [], torch.zeros(len(batch), dtype=torch.float64), {}
    for place, learner in enumerate(learners):
        # Winners are the even responses.
        responses = [side for number in batch for side in learner.sides(number)]
        examples = learner.trainer.measure(responses, learner.decoding, learner.replay)
        examples = [example for example in examples if example.trace.scored]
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

    def weighted(examples: Sequence[Example], scores: Tensor) -> Tensor:
        lengths = [len(example.trace.scored) for example in examples]
        return (scores * scores.new_tensor(np.repeat([weights[e.response] for e in examples], lengths))).sum()

    norms = [
        learner.trainer.step(examples, learner.decoding, weighted)[1]
        for learner, examples in zip(learners, measured, strict=True)
    ]
    return {
        "loss": -torch.nn.functional.logsigmoid(margins).sum().item(),
        "grad_norm": math.hypot(*norms),
        "margin": margins.sum().item(),
        # A tie, as at the first step from a reference, is half right.
        "preference_accuracy": ((margins.sign() + 1) / 2).sum().item(),
        **sums,
        **{f"{place}/grad_norm": norm for place, norm in enumerate(norms)},
    }
