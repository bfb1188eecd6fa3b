"""The value model's part of an epoch: values for every token, and then steps towards the returns."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.traces import Trace
from rlx.training.batching import Example
from rlx.training.epoch import Epoch, Scores
from rlx.training.experience import Experience, per_token
from rlx.training.losses import value_loss
from rlx.training.trainer import Trainer
from rlx.training.value.returns import outcome_rewards, process_rewards, standard_scores, stepwise_targets

_PREFIX = "value/"


class Targets(NamedTuple):
    returns: Scores
    advantages: Scores


class ValueUpdate:
    """`outcomes` gives each response's reward. With `chunk_tokens`, the judge's scores take its place."""

    def __init__(
        self,
        epoch: Epoch,
        trainer: Trainer,
        experience: Experience,
        outcomes: Callable[[], Sequence[float]],
        chunk_tokens: int | None,
    ) -> None:
        if trainer.checkpoint.family != experience.family:
            raise RlxError(
                f"The value model is of the {trainer.checkpoint.family} family, and the policy of the "
                f"{experience.family} family. Set trainer.value.path to a model of the policy's, or to null."
            )
        self._epoch = epoch
        self._trainer = trainer
        self._experience = experience
        self._cfg = experience.cfg.value
        self._outcomes = outcomes
        self._chunk_tokens = chunk_tokens
        self._chunk_scores: list[list[float]] = []
        if chunk_tokens is not None:
            for group in experience.groups:
                self._chunk_scores += standard_scores(group.members, chunk_tokens)
        self._steps = experience.split(self._cfg.steps_per_epoch or experience.cfg.steps_per_epoch)
        self._weights = experience.step_weights(len(self._steps))

    def add_scoring(self) -> None:
        self._epoch.add_scoring("value", self._trainer, self._steps)

    def add_steps(self) -> None:
        for examples in self._steps:
            self._epoch.add_step(_PREFIX, self._trainer, examples, self._loss)

    def advantages(self) -> Scores:
        """From the values before this epoch's steps."""
        return self._targets.advantages

    def metrics(self) -> dict[str, float]:
        metrics = self._epoch.means(_PREFIX, ["clip_fraction"])
        scored = self._steps and len(self._epoch.scores["value"]) == len(self._experience.examples)
        return metrics | self._fit if scored else metrics

    @cached_property
    def _targets(self) -> Targets:
        experience, targets, outcomes = self._experience, Targets({}, {}), self._outcomes()
        for response, examples in experience.examples_of.items():
            places = np.concatenate([each.trace.scored for each in examples])
            steps = np.concatenate([self._steps_of(each.trace) for each in examples])
            values = np.concatenate([self._epoch.scores["value"][each.index] for each in examples])
            if self._chunk_tokens is None:
                rewards = outcome_rewards(steps, outcomes[response])
            else:
                scores, block_size = self._chunk_scores[response], experience.decoding.block_size
                rewards = process_rewards(places, steps, scores, self._chunk_tokens, block_size)
            found = stepwise_targets(steps, rewards, values, self._cfg.gamma, self._cfg.lam)
            ends = np.cumsum([len(each.trace.scored) for each in examples])[:-1]
            for target, tokens in zip(targets, found, strict=True):
                target.update(zip([each.index for each in examples], np.split(tokens, ends), strict=True))
        return targets

    @cached_property
    def _fit(self) -> dict[str, float]:
        values, returns = (
            np.concatenate([scores[each.index] for each in self._experience.examples], dtype=float)
            for scores in (self._epoch.scores["value"], self._targets.returns)
        )
        explained = 1 - (returns - values).var() / returns.var() if np.ptp(returns) else 0.0
        return {_PREFIX + "mean": float(values.mean()), _PREFIX + "explained_variance": float(explained)}

    def _steps_of(self, trace: Trace) -> np.ndarray:
        places = np.array(trace.scored)
        if self._experience.family == "autoregressive":
            return places
        return np.array(trace.completion.step_map + trace.completion.tail_step_map)[places]

    def _loss(self, batch: Sequence[Example], values: Tensor) -> Tensor:
        old, returns, weights = (
            per_token(each, batch, values)
            for each in (self._epoch.scores["value"], self._targets.returns, self._weights)
        )
        losses = value_loss(values, old, returns, self._cfg.clip)
        self._epoch.count(_PREFIX, losses)
        return (losses.loss * weights).sum()
