"""Which tasks each epoch works on, and how an agent is asked them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.data.mixture import draw_mixture
from rlx.data.splits import table_name
from rlx.data.table import TaskTable
from rlx.data.task import Task
from rlx.errors import RlxError
from rlx.plan import Stage
from rlx.runs.manifest import read_json
from rlx.runs.metrics import DROPPED
from rlx.runs.origin import epochs_before
from rlx.seeds import derive_seed
from rlx.stages.files import RunFiles
from rlx.trajectory import TaskKey
from rlx.tree import grouped


class TaskStore:
    def __init__(self, cfg: Config, files: RunFiles) -> None:
        self._cfg, self._files = cfg, files
        self.table = cache(lambda name: TaskTable(files.run.tasks(name)))
        # A fork goes on with the tasks and the random numbers that its parent would have had next.
        self.epochs_before = epochs_before(files.run)

    def usable(self, table: str) -> NDArray[np.int64]:
        """Positions of the tasks whose prompts fit."""
        dropped = read_json(self._files.require(self._files.run.path / "prepare") / DROPPED)[table]
        return np.delete(np.arange(len(self.table(table))), dropped)

    def of_stage(self, stage: Stage) -> list[list[TaskKey]]:
        """The stage's tasks from each of its tables."""
        cfg = self._cfg
        if stage.evaluates:
            return [
                [(name, place) for place in self.usable(table_name(True, name))[: cfg.eval.tasks].tolist()]
                for name in (None, *cfg.eval_sets())
            ]
        if not stage.purpose:
            return [self._with_spares(stage.epoch)[: cfg.rollout.tasks]]
        # Collections of pairs go through the tasks at their own pace.
        preferences = cfg.trainer.preferences
        epoch = 1 + (self.epochs_before + stage.epoch - 1) // (preferences.every or 1)
        return [self._draw(preferences.tasks or cfg.rollout.tasks, cfg.seed, epoch)]

    def successors(self, epoch: int) -> dict[TaskKey, TaskKey]:
        """Under dynamic sampling, the task that takes each one's place if its group is dropped."""
        drawn = self._with_spares(epoch)
        return dict(zip(drawn, drawn[self._cfg.rollout.tasks :], strict=False))

    def _with_spares(self, epoch: int) -> list[TaskKey]:
        rollout = self._cfg.rollout
        return self._draw(rollout.tasks * (1 + rollout.refills), self._cfg.seed, self.epochs_before + epoch)

    def training_sets(self) -> dict[str | None, range]:
        """Where each lies in their table, by its name. The main one's is None."""
        mix = self._files.run.pins.data.get("mix") or {"": {"count": len(self.table("train"))}}
        ends = pairwise(accumulate((each["count"] for each in mix.values()), initial=0))
        return {name or None: range(*bounds) for name, bounds in zip(mix, ends, strict=True)}

    def read(self, stage: Stage, keys: Iterable[TaskKey]) -> dict[TaskKey, Task]:
        found: dict[TaskKey, Task] = {}
        for dataset, wanted in grouped(dict.fromkeys(keys), lambda key: key[0]).items():
            table = self.table(table_name(stage.evaluates, dataset))
            found |= zip(wanted, table.take([position for _, position in wanted]), strict=True)
        return found

    def for_epoch(self, stage: Stage) -> list[Task]:
        """The tasks of a train stage that learns from the data itself."""
        return list(self.read(stage, (key for keys in self.of_stage(stage) for key in keys)).values())

    def for_warm_start(self, seed: int) -> list[Task]:
        """No more than it can get through, so that a large dataset need not fit in memory."""
        keys = self._draw(self._cfg.warm_start.steps * self._cfg.warm_start.batch_size, seed, epoch=1)
        return self.table("train").take(sorted(position for _, position in keys))

    def _draw(self, wanted: int, seed: int, epoch: int) -> list[TaskKey]:
        cfg, usable = self._cfg, self.usable("train")
        if not len(usable):
            # The prepare stage lets this pass in a run that only evaluates, which may later be extended.
            raise RlxError("No training prompt fits model.max_prompt_tokens. Start a run with a higher one.")
        if not cfg.datasets:
            return [(None, place) for place in usable[draw(len(usable), wanted, seed, epoch)].tolist()]
        sets = self.training_sets()
        weights = [(cfg.datasets[name] if name else cfg.dataset).weight for name in sets]
        drawn = draw_mixture(usable, [len(rows) for rows in sets.values()], weights, wanted, seed, epoch)
        # Spread evenly, so that no shard gets all the tasks that are slow to sample or to grade.
        spread = [
            ((number + 0.5) / len(places), (name, place))
            for name, places in zip(sets, drawn, strict=True)
            for number, place in enumerate(places.tolist())
        ]
        return [key for _, key in sorted(spread, key=lambda pair: pair[0])]


def as_seen_by(agent: Agent, team: Sequence[Agent], task: Task) -> Task:
    """A task's prefix starts only the last agent's turn, and an agent may have solutions of its own."""
    if agent.solution:
        solution = task.row.get(agent.solution)
        task = replace(task, solution=None if solution is None else str(solution))
    return task if agent.name == team[-1].name else replace(task, prefix="")


def draw(available: int, wanted: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Epochs go through a shuffle of the tasks, then through another. No epoch has a task twice."""
    wanted = min(wanted, available)
    shuffle, turn = divmod(epoch - 1, available // wanted)
    # RandomState, because numpy promises never to change its stream.
    order = np.random.RandomState(derive_seed(seed, "tasks", shuffle) % 2**32).permutation(available)
    return order[turn * wanted : (turn + 1) * wanted]
