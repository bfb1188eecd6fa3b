"""Which tasks each epoch works on."""

import numpy as np
from numpy.typing import NDArray

from rlx.plan import Stage
from rlx.runs.publish import read_json
from rlx.seeds import derive_seed
from rlx.stages.context import Context

DROPPED = "dropped.json"


def split_of(stage: Stage) -> str:
    return "eval" if stage.evaluates else "train"


def usable(ctx: Context, split: str) -> NDArray[np.int64]:
    """Positions of the tasks whose prompts fit."""
    dropped = read_json(ctx.run.path / "prepare" / DROPPED)[split]
    return np.delete(np.arange(len(ctx.tables[split])), dropped)


def stage_tasks(ctx: Context, stage: Stage) -> list[int]:
    positions = usable(ctx, split_of(stage))
    if stage.evaluates:
        return list(positions[: ctx.cfg.eval.tasks].tolist())
    return list(positions[draw(len(positions), ctx.cfg.rollout.tasks, ctx.cfg.seed, stage.epoch)].tolist())


def draw(available: int, wanted: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Epochs go through a shuffle of the tasks, then through another. No epoch has a task twice."""
    wanted = min(wanted, available)
    shuffle, turn = divmod(epoch - 1, available // wanted)
    # RandomState, because numpy promises never to change its stream.
    order = np.random.RandomState(derive_seed(seed, "tasks", shuffle) % 2**32).permutation(available)
    return order[turn * wanted : (turn + 1) * wanted]
