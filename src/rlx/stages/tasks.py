"""Which tasks each epoch works on, and how an agent is asked them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rlx.config.team import Agent
from rlx.data.task import Task
from rlx.plan import Stage
from rlx.runs.publish import read_json
from rlx.seeds import derive_seed
from rlx.stages.context import Context
from rlx.tree import grouped

DROPPED = "dropped.json"
# A further evaluation set's name, or else None, and a position in the table.
TaskKey = tuple[str | None, int]


def table_name(evaluates: bool, dataset: str | None = None) -> str:
    return f"eval-{dataset}" if dataset else "eval" if evaluates else "train"


def usable(ctx: Context, table: str) -> NDArray[np.int64]:
    """Positions of the tasks whose prompts fit."""
    dropped = read_json(ctx.require(ctx.run.path / "prepare") / DROPPED)[table]
    return np.delete(np.arange(len(ctx.table(table))), dropped)


def stage_tasks(ctx: Context, stage: Stage) -> list[list[TaskKey]]:
    """The stage's tasks from each of its tables."""
    cfg = ctx.cfg
    if not stage.evaluates:
        positions, wanted, turn = usable(ctx, "train"), cfg.rollout.tasks, stage.epoch
        if stage.purpose:
            # Collections of pairs go through the tasks at their own pace.
            preferences = cfg.trainer.preferences
            wanted, turn = preferences.tasks or wanted, 1 + (stage.epoch - 1) // (preferences.every or 1)
        chosen = positions[draw(len(positions), wanted, cfg.seed, turn)]
        return [[(None, position) for position in chosen.tolist()]]
    return [
        [(name, position) for position in usable(ctx, table_name(True, name))[: cfg.eval.tasks].tolist()]
        for name in (None, *cfg.eval.datasets)
    ]


def read_tasks(ctx: Context, stage: Stage, keys: Iterable[TaskKey]) -> dict[TaskKey, Task]:
    found: dict[TaskKey, Task] = {}
    for dataset, wanted in grouped(dict.fromkeys(keys), lambda key: key[0]).items():
        table = ctx.table(table_name(stage.evaluates, dataset))
        found |= zip(wanted, table.take([position for _, position in wanted]), strict=True)
    return found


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
