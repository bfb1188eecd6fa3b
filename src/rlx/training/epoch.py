"""An epoch's work as a list of scoring passes and optimiser steps, which can be resumed between any two."""

import base64
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.batching import Example
from rlx.training.losses import TokenLosses
from rlx.training.scorer import Scorer
from rlx.training.trainer import Loss, Trainer
from rlx.world import World

log = logging.getLogger(__name__)

# A number for each scored token, by the index of its example.
Scores = dict[int, np.ndarray]


@dataclass(frozen=True)
class Progress:
    # Optimiser steps taken in this epoch, and how many it has in all.
    step: int
    steps: int
    # Over the steps so far; the same on every rank.
    metrics: dict[str, float]
    # Collective. What `resume` needs, as JSON. Call it before asking for the next step.
    snapshot: Callable[[], dict[str, Any]]


class Epoch:
    """Work is first added, and then run. All that it leaves behind is in `scores` and `totals`."""

    def __init__(self, world: World, decoding: Decoding) -> None:
        self._world = world
        self._decoding = decoding
        self._work: list[Callable[[], None]] = []
        # A digest of each piece of work, by which a snapshot of other work is recognised.
        self._outline: list[int] = []
        self._done = 0
        self._step_places: list[int] = []
        # By name, and the same on every rank.
        self.scores: dict[str, Scores] = defaultdict(dict)
        self.totals: dict[str, float] = defaultdict(float)
        # This rank's sums, which join `totals` when the current piece of work ends.
        self.sums: dict[str, float] = defaultdict(float)

    def add(self, name: str, examples: Sequence[Example], work: Callable[[], None]) -> None:
        self._work.append(work)
        self._outline.append(derive_seed(name, *(len(example.trace.scored) for example in examples)))

    def add_scoring(self, name: str, scorer: Scorer, parts: Sequence[Sequence[Example]]) -> None:
        """A pass over each part, which fills `scores[name]`."""

        def keep(part: Sequence[Example]) -> None:
            self.scores[name] |= self.score(scorer, part)

        for part in parts:
            self.add(name, part, partial(keep, part))

    def add_step(self, prefix: str, trainer: Trainer, examples: Sequence[Example], loss: Loss) -> None:
        def step() -> None:
            total, norm = trainer.step(examples, self._decoding, loss)
            log.debug("%sloss %.4g, gradient norm %.4g", prefix, total, norm)
            for name, value in (("steps", 1), ("loss", total), ("grad_norm", norm)):
                self.totals[prefix + name] += value

        self._step_places.append(len(self._work))
        self.add(prefix + "step", examples, step)

    def score(self, scorer: Scorer, examples: Sequence[Example]) -> Scores:
        """Collective. Every rank gets the scores of all the examples."""
        mine = scorer.logprobs(examples, self._decoding)
        parts = self._world.gather({index: scores.numpy() for index, scores in mine.items()})
        return {index: scores for part in parts for index, scores in part.items()}

    def count(self, prefix: str, losses: TokenLosses) -> None:
        self.sums[prefix + "tokens"] += len(losses.loss)
        for name, values in losses.statistics.items():
            self.sums[prefix + name] += values.sum().item()

    def means(self, prefix: str, statistics: Sequence[str]) -> dict[str, float]:
        """Of the steps so far: their number, mean loss and gradient norm, and the tokens' `statistics`."""
        steps, tokens = self.totals[prefix + "steps"], self.totals[prefix + "tokens"]
        counts = {"loss": steps, "grad_norm": steps, "steps": 1} | dict.fromkeys(statistics, tokens)
        return {prefix + name: self.totals[prefix + name] / max(count, 1) for name, count in counts.items()}

    def run(
        self, metrics: Callable[[], dict[str, float]], resume: dict[str, Any] | None
    ) -> Iterator[Progress]:
        def report() -> Progress:
            taken = sum(place < self._done for place in self._step_places)
            return Progress(taken, len(self._step_places), metrics(), self._snapshot)

        if resume is not None:
            self._restore(resume)
        if self._done == len(self._work):
            yield report()
        for work in self._work[self._done :]:
            work()
            self._done += 1
            for sums in self._world.gather(dict(self.sums)):
                for name, value in sums.items():
                    self.totals[name] += value
            self.sums.clear()
            yield report()

    def _snapshot(self) -> dict[str, Any]:
        scores = {
            name: {str(index): base64.b64encode(each.tobytes()).decode() for index, each in found.items()}
            for name, found in self.scores.items()
        }
        return {"outline": self._outline, "done": self._done, "totals": dict(self.totals), "scores": scores}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        if snapshot.get("outline") != self._outline:
            raise RlxError(
                "The saved progress belongs to other responses or settings. Start the epoch again."
            )
        self._done = snapshot["done"]
        self.totals.update(snapshot["totals"])
        for name, found in snapshot["scores"].items():
            for index, text in found.items():
                self.scores[name][int(index)] = np.frombuffer(base64.b64decode(text), dtype=np.float32)
