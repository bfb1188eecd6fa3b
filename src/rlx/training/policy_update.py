"""The policy's part of an epoch: the log-probabilities that its loss compares with, and then its steps."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from rlx.training.batching import Example
from rlx.training.epoch import Epoch
from rlx.training.experience import ByExample, Experience, per_token
from rlx.training.gap import count_gap, sampled_logprobs
from rlx.training.losses import kl_estimate, policy_loss
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer


class PolicyUpdate:
    """If `stale`, older weights drew the responses: `behaviour`, or else the sampler's record, says how."""

    def __init__(
        self,
        epoch: Epoch,
        trainer: Trainer,
        experience: Experience,
        steps: Sequence[Sequence[Example]],
        *,
        stale: bool,
        reference: Scorer | None,
        behaviour: Scorer | None,
    ) -> None:
        self._epoch = epoch
        self._trainer = trainer
        self._cfg = trainer.cfg
        self._experience = experience
        self._steps = steps
        self._stale = stale
        self._frozen = {"reference": reference, "behaviour": behaviour if stale else None}
        self._weights = experience.step_weights(len(steps))
        self._kl_scales = [weight.kl_scale for weight in experience.weights]

    def add_scoring(self) -> None:
        # The first step's own log-probabilities are the old ones, unless the advantages need them sooner.
        for examples in self._steps[0 if self._cfg.penalises_returns else 1 :]:
            self._epoch.add("old", examples, partial(self._score_old, examples))
        for name, scorer in self._frozen.items():
            if scorer is not None:
                self._epoch.add_scoring(name, scorer, self._steps)

    def add_steps(self, advantages: Callable[[], ByExample]) -> None:
        """`advantages` is called once, when all scoring is done."""
        advantages = cache(advantages)
        spans_passes = len(self._experience.examples) > len(self._experience.examples_of)
        for number, examples in enumerate(self._steps):
            if number and spans_passes and self._cfg.ratio == "sequence":
                self._epoch.add_scoring("current", self._trainer, [examples])
            self._epoch.add_step("", self._trainer, examples, partial(self._loss, advantages))

    def penalties(self) -> dict[int, float]:
        """What the KL penalty takes from each response's return."""
        if not self._cfg.penalises_returns:
            return {}
        return {
            response: self._cfg.reference_kl_coef
            * kl_estimate(torch.from_numpy(self._log_ratios("old", "reference", response))).sum().item()
            for response in self._experience.examples_of
        }

    def metrics(self) -> dict[str, float]:
        statistics = ["kl", "clip_fraction", "capped_fraction"]
        if self._cfg.needs_reference:
            statistics.append("reference_kl")
        return self._epoch.means("", statistics) | {"tokens": self._epoch.totals["tokens"]}

    def _score_old(self, examples: Sequence[Example]) -> None:
        old = self._epoch.scores["old"]
        old |= self._epoch.score(self._trainer, examples)
        if self._cfg.replays_steps:
            count_gap(self._epoch, self._trainer.world.share(examples), old)

    def _loss(
        self, advantages: Callable[[], ByExample], batch: Sequence[Example], logprobs: Tensor
    ) -> Tensor:
        scores, cfg = self._epoch.scores, self._cfg
        spread = partial(per_token, batch=batch, like=logprobs)
        if batch[0].index in scores["old"]:
            old = spread(scores["old"])
        else:
            old = logprobs.detach()
            if cfg.replays_steps:
                parts = old.cpu().split([len(example.trace.scored) for example in batch])
                own = {example.index: part.numpy() for example, part in zip(batch, parts, strict=True)}
                count_gap(self._epoch, batch, own)
        frozen = {name: spread(scores[name]) for name, scorer in self._frozen.items() if scorer is not None}
        if self._stale and "behaviour" not in frozen:
            frozen["behaviour"] = spread({each.index: sampled_logprobs(each.trace) for each in batch})
        mean = self._sequence_means(batch, logprobs.detach() - old) if cfg.ratio == "sequence" else None
        losses = policy_loss(
            logprobs,
            old,
            spread(advantages()),
            cfg,
            kl_scale=spread(self._kl_scales),
            sequence_log_ratio=mean,
            **frozen,
        )
        self._epoch.count("", losses)
        return (losses.loss * spread(self._weights)).sum()

    def _sequence_means(self, batch: Sequence[Example], log_ratios: Tensor) -> Tensor:
        """For each token, the mean log-ratio of its response."""
        if batch[0].index in self._epoch.scores["current"]:
            means = {each.index: self._log_ratios("current", "old", each.response).mean() for each in batch}
            return per_token(means, batch, log_ratios)
        # Either every example is a whole response, or this is the first step and every ratio is 1.
        parts = log_ratios.split([len(example.trace.scored) for example in batch])
        return torch.cat([part.mean().expand_as(part) for part in parts])

    def _log_ratios(self, first: str, second: str, response: int) -> np.ndarray:
        scores, examples = self._epoch.scores, self._experience.examples_of[response]
        return np.concatenate([scores[first][each.index] - scores[second][each.index] for each in examples])
