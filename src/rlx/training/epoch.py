"""One epoch's policy update, which can be stopped and resumed between passes over a step's responses."""

import base64
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.traces import Replay
from rlx.sampling.decoding import Decoding
from rlx.training.advantages import select_groups
from rlx.training.batching import Example, split_evenly
from rlx.training.losses import policy_loss, token_weights
from rlx.trajectory import Trajectory

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)

# Responses that are scored to measure the log-probability gap when there is nothing to train on.
_GAP_SAMPLE = 64


@dataclass(frozen=True)
class Progress:
    # Optimiser steps taken in this epoch, and how many it has in all.
    step: int
    steps: int
    # Over the steps so far; the same on every rank.
    metrics: dict[str, float]
    # Collective. What `update(resume=...)` needs, as JSON. Call it before asking for the next step.
    snapshot: Callable[[], dict[str, Any]]


class Epoch:
    def __init__(
        self, trainer: "Trainer", trajectories: Sequence[Trajectory], decoding: Decoding, seed: int
    ) -> None:
        self._trainer = trainer
        self._decoding = decoding
        cfg = trainer.cfg
        groups = select_groups(trajectories, cfg)
        random.Random(seed).shuffle(groups)
        members = [trajectory for group in groups for trajectory, _ in group]
        advantages = [advantage for group in groups for _, advantage in group]
        self._groups_used = sum(any(advantage for _, advantage in group) for group in groups)
        if not self._groups_used:
            scorable = [trajectory for trajectory in trajectories if trajectory.completion.tokens]
            members = sorted(scorable, key=lambda trajectory: (trajectory.task, trajectory.sample))[
                :_GAP_SAMPLE
            ]
        replay = Replay(shrink=cfg.shrink, post_num=cfg.post_num, tail_pads=True)
        pairs = [(each.prompt_ids, each.completion) for each in members]
        self._examples = trainer.measure(pairs, decoding, replay)

        self._steps: list[Sequence[Example]] = []
        if self._groups_used and self._examples:
            self._advantages = [advantages[example.response] for example in self._examples]
            # Without a KL term, a response of no advantage has no gradient. It only counts in the weights.
            active = [each for each in self._examples if self._advantages[each.index] or cfg.kl_coef]
            responses = [list(parts) for _, parts in groupby(active, lambda example: example.response)]
            shares = split_evenly(responses, min(cfg.steps_per_epoch, len(responses)))
            self._steps = [list(chain.from_iterable(share)) for share in shares]
            full_attention = trainer.checkpoint.family == "full_attention"
            weights = token_weights(self._examples, cfg.average_over, full_attention)
            # The mean of the steps' losses is the epoch's loss.
            self._weights = [weight.token * len(self._steps) for weight in weights]
            self._kl_scales = [weight.kl_scale for weight in weights]

        self._done = 0
        # How many of the steps after the first have their old log-probabilities.
        self._scored = 0
        # Log-probabilities at the epoch's start, by example, for the steps to come.
        self._old: dict[int, Tensor] = {}
        # Sums for the metrics: over all ranks, and on this rank since they were last pooled.
        self._totals: dict[str, float] = defaultdict(float)
        self._unpooled: dict[str, float] = defaultdict(float)

    def run(self, resume: dict[str, Any] | None) -> Iterator[Progress]:
        if not self._steps:
            if self._trainer.world.leads:
                log.warning("No learning signal: no usable group has unequal rewards. No step is taken.")
            self._measure_gap(self._trainer.logprobs(self._examples, self._decoding))
            yield self._report()
            return
        if resume is not None:
            self._restore(resume)
            if self._done == len(self._steps):
                yield self._report()
        # The first step needs no such pass: its own log-probabilities are the old ones.
        for examples in self._steps[1 + self._scored :]:
            old = self._trainer.logprobs(examples, self._decoding)
            self._measure_gap(old)
            self._old |= old
            self._scored += 1
            yield self._report()
        for examples in self._steps[self._done :]:
            loss, norm = self._trainer.step(examples, self._decoding, self._loss)
            self._done += 1
            self._totals["loss"] += loss
            self._totals["grad_norm"] += norm
            for example in examples:
                self._old.pop(example.index, None)
            log.debug(
                "Step %d of %d: loss %.4g, gradient norm %.4g", self._done, len(self._steps), loss, norm
            )
            yield self._report()

    def _loss(self, batch: Sequence[Example], logprobs: Tensor) -> Tensor:
        indices = [example.index for example in batch]
        lengths = [len(example.trace.scored) for example in batch]
        if self._done == 0:
            old = logprobs.detach()
            self._measure_gap(dict(zip(indices, old.cpu().split(lengths), strict=True)))
        else:
            old = torch.cat([self._old[index] for index in indices]).to(logprobs.device)

        def per_token(values: Sequence[float]) -> Tensor:
            return logprobs.new_tensor(np.repeat([values[index] for index in indices], lengths))

        losses = policy_loss(
            logprobs, old, per_token(self._advantages), self._trainer.cfg, per_token(self._kl_scales)
        )
        self._unpooled["tokens"] += len(logprobs)
        self._unpooled["kl"] += losses.kl.sum().item()
        self._unpooled["clipped"] += losses.clipped.sum().item()
        return (losses.loss * per_token(self._weights)).sum()

    def _measure_gap(self, old: dict[int, Tensor]) -> None:
        for index, logprobs in old.items():
            trace = self._examples[index].trace
            # The tail comes last, and the sampler keeps no log-probabilities for it.
            end = len(trace.completion.tokens)
            sampled = [trace.completion.logprobs[place] for place in trace.scored if place < end]
            self._unpooled["gap"] += float(np.abs(logprobs.numpy()[: len(sampled)] - np.array(sampled)).sum())
            self._unpooled["gap_tokens"] += len(sampled)

    def _report(self) -> Progress:
        totals = self._totals
        for sums in self._trainer.world.gather(self._unpooled):
            for name, value in sums.items():
                totals[name] += value
        self._unpooled = defaultdict(float)
        steps, tokens = max(self._done, 1), max(totals["tokens"], 1)
        metrics = {
            "loss": totals["loss"] / steps,
            "grad_norm": totals["grad_norm"] / steps,
            "logprob_gap": totals["gap"] / max(totals["gap_tokens"], 1),
            "kl": totals["kl"] / tokens,
            "clip_fraction": totals["clipped"] / tokens,
            "steps": float(self._done),
            "tokens": float(totals["tokens"]),
            "groups_used": float(self._groups_used),
        }
        return Progress(self._done, len(self._steps), metrics, self._snapshot)

    def _snapshot(self) -> dict[str, Any]:
        mine = {
            str(index): base64.b64encode(old.numpy().tobytes()).decode() for index, old in self._old.items()
        }
        old = {index: text for part in self._trainer.world.gather(mine) for index, text in part.items()}
        return {"step": self._done, "scored": self._scored, "totals": dict(self._totals), "old_logprobs": old}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        self._done, self._scored = snapshot["step"], snapshot["scored"]
        self._totals = defaultdict(float, snapshot["totals"])
        for index, text in snapshot["old_logprobs"].items():
            self._old[int(index)] = torch.tensor(np.frombuffer(base64.b64decode(text), dtype=np.float32))
        waiting = self._steps[max(1, self._done) : 1 + self._scored]
        expected = {each.index: len(each.trace.scored) for step in waiting for each in step}
        found = {index: len(old) for index, old in self._old.items()}
        if expected != found or max(self._done, 1 + self._scored) > len(self._steps):
            raise RlxError(
                "The saved progress belongs to other responses or settings. Start the epoch again."
            )
