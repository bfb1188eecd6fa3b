"""The one loop of optimiser steps, which can stop before any step or scoring pass, and go on from there.

An update is ordinary code. A resumed one runs again from its first line: the loop hands back what had been
computed, and skips the steps that had been taken.
"""

import base64
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlx.errors import RlxError
from rlx.meter import counted
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.examples import Example, Scores
from rlx.training.scorer import Scorer
from rlx.training.snapshots import EMPTY, PER_TOKEN, UNMEASURED, Snapshot, current
from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)

T = TypeVar("T")
Metrics = dict[str, float]


class UpdateResult(NamedTuple):
    metrics: Metrics
    # Under policy gradient: the place of each trajectory that was trained on, and its advantage.
    advantages: Sequence[tuple[int, float | list[float]]] = ()


def averaged(statistics: Mapping[str, T]) -> dict[str, T]:
    """Marks a step's sums as those whose means over tokens `StepLoop.means` reports."""
    return {PER_TOKEN + name: each for name, each in statistics.items()}


class StepLoop:
    """The same on every rank. `may_stop` is called between pieces of work, and stops the loop by raising.

    To go on later, keep `snapshot()` with the weights and optimiser state of that moment.
    """

    def __init__(
        self, saved: Snapshot | None = None, may_stop: Callable[["StepLoop"], None] = lambda loop: None
    ) -> None:
        self._may_stop = may_stop
        self._has_worked = False
        self._restore(current(saved) if saved else EMPTY)

    def each(self, items: Sequence[T], update: Callable[[T], UpdateResult]) -> list[UpdateResult]:
        """One update after another, such as one for each agent. Those that had finished are not repeated."""
        for item in items[len(self._finished) :]:
            result = update(item)
            self._restore(EMPTY | {"finished": [*self._finished, result]})
        return self._finished

    def expect(self, sizes: Iterable[int], name: str = "data") -> None:
        """Describe the update's data, so that progress on other data is never taken for this one's."""
        digest = derive_seed(*sizes)
        if self.once(name, lambda: digest) != digest:
            raise RlxError("The saved progress belongs to other data or settings. Start the epoch again.")

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """A value that a resumed update must not compute again. JSON must be able to hold it."""
        if name not in self._values:
            self._values[name] = compute()
        value: T = self._values[name]
        return value

    def score(
        self, name: str, model: Scorer, parts: Iterable[Sequence[Example]], decoding: Decoding
    ) -> Scores:
        """The model's outputs without gradient, as they were when `name` first asked for each part."""
        scores = self._scores.setdefault(name, {})
        for part in parts:
            if any(example.index not in scores for example in part):
                self._pause()
                scores |= model.score(part, decoding)
        return scores

    def scheduled(self, batches: Sequence[T], trainers: Sequence[Trainer], prefix: str = "") -> Iterator[T]:
        """As `steps`, with the trainers at the rate that their schedules give each."""
        for number, batch in self.steps(list(enumerate(batches)), prefix):
            for trainer in trainers:
                trainer.schedule(number, len(batches))
            yield batch

    def steps(self, batches: Iterable[T], prefix: str = "") -> Iterator[T]:
        """The batches that still need a step. Each must be followed by `record` with the same prefix."""
        for batch in counted("steps", batches, skip=int(self.totals.get(prefix + "steps", 0))):
            self._pause()
            yield batch

    def record(self, sums: Mapping[str, float], prefix: str = "") -> None:
        log.debug("%sloss %.4g, gradient norm %.4g", prefix, sums["loss"], sums["grad_norm"])
        for name, value in {**sums, "steps": 1.0}.items():
            self.totals[prefix + name] = self.totals.get(prefix + name, 0.0) + value

    def means(self, prefix: str = "") -> Metrics:
        """The number of steps, their mean loss and gradient norm, and the means of per-token statistics."""
        own = {
            name.removeprefix(prefix): total for name, total in self.totals.items() if name.startswith(prefix)
        }
        steps = own.get("steps", 0.0)
        means = {name: own.get(name, 0.0) / max(steps, 1) for name in ("loss", "grad_norm")} | {
            "steps": steps
        }
        for name, total in own.items():
            if name.startswith(PER_TOKEN):
                name = name.removeprefix(PER_TOKEN)
                means[name] = total / (own["tokens"] - own.get(UNMEASURED + name, 0))
        return {prefix + name: value for name, value in means.items()}

    def snapshot(self) -> Snapshot:
        scores = {
            name: {str(index): base64.b64encode(each.tobytes()).decode() for index, each in found.items()}
            for name, found in self._scores.items()
        }
        kept = {"finished": self._finished, "totals": dict(self.totals), "values": dict(self._values)}
        return EMPTY | kept | {"scores": scores, "migrated": self.migrated}

    def _restore(self, snapshot: Snapshot) -> None:
        self._finished = [UpdateResult(*each) for each in snapshot["finished"]]
        # Whether a release with the first format began the current update.
        self.migrated: bool = snapshot["migrated"]
        # Sums over the current update's steps.
        self.totals: dict[str, float] = dict(snapshot["totals"])
        self._values: dict[str, Any] = dict(snapshot["values"])
        self._scores: dict[str, Scores] = {
            name: {
                int(index): np.frombuffer(base64.b64decode(text), np.float32) for index, text in found.items()
            }
            for name, found in snapshot["scores"].items()
        }

    def _pause(self) -> None:
        # Never before the first piece of work, so that even a short time limit makes progress.
        if self._has_worked:
            self._may_stop(self)
        self._has_worked = True
