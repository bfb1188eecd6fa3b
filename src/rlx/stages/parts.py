"""Divides an array's shards among ranks, in parts that are saved as they finish."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx.plan import Unit
from rlx.runs.publish import discard, is_published, publishing
from rlx.runs.shards import read_shard, write_shard
from rlx.stages.context import Context, Interrupted
from rlx.stages.tasks import TaskKey, stage_tasks
from rlx.training.batching import split_evenly
from rlx.trajectory import Trajectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """Tasks that one rank does in one go. A resume divides them in the same way, whatever is done."""

    unit: Unit
    tasks: Sequence[TaskKey]
    # None where it is the whole shard.
    folder: Path | None

    def earlier(self, ctx: Context) -> list[Trajectory]:
        """These tasks' trajectories, from the arrays that the unit reads."""
        shards = [ctx.run.output(source) for source in self.unit.inputs if source.shard is not None]
        wanted = set(self.tasks)
        return [item for shard in shards for item in read_shard(shard) if (item.dataset, item.task) in wanted]


def work_in_parts(
    ctx: Context, units: Sequence[Unit], drivers: Sequence[int], produce: Callable[[Part], list[Trajectory]]
) -> None:
    """Collective. Only the ranks in `drivers` call `produce`."""
    stage, world = units[0].stage, ctx.world
    assert stage.shards
    tables = [split_evenly(tasks, stage.shards) for tasks in stage_tasks(ctx, stage)]
    # Enough pieces to give every driver the same number, however few shards there are.
    pieces = len(drivers) // math.gcd(len(drivers), len(units))
    parts = {
        unit: _divide(ctx, unit, [key for shards in tables for key in shards[unit.shard or 0]], pieces)
        for unit in world.select(units, lambda unit: not ctx.run.published(unit))
    }
    every_part = [part for own in parts.values() for part in own]
    left = world.select(every_part, lambda part: not (part.folder and is_published(part.folder)))
    mine = left[drivers.index(world.rank) :: len(drivers)] if world.rank in drivers else []
    while mine:
        part = mine.pop(0)
        inputs = ctx.require_inputs(part.unit)
        trajectories = produce(part)
        if part.folder:
            with publishing(part.folder, inputs) as draft:
                write_shard(draft, trajectories, graded=stage.kind != "sample")
        else:
            _publish(ctx, part.unit, trajectories)
        where = part.folder.relative_to(ctx.run.path) if part.folder else part.unit.path
        done = "Sampled" if stage.kind == "sample" else "Judged"
        log.info("%s %d completions into %s.", done, len(trajectories), where)
        if ctx.warned():
            break
    if world.any(bool(mine)):
        raise Interrupted

    for unit in world.share([unit for unit, own in parts.items() if len(own) > 1]):
        folders = [ctx.require(part.folder) for part in parts[unit] if part.folder]
        _publish(ctx, unit, [item for folder in folders for item in read_shard(folder)])
        discard(ctx.run.progress(unit))


def _divide(ctx: Context, unit: Unit, tasks: Sequence[TaskKey], pieces: int) -> list[Part]:
    cfg, stage = ctx.cfg, unit.stage
    # The most that a task can have: later turns are not read just to count them.
    each = cfg.eval.samples if stage.evaluates else cfg.group_size(stage.purpose) * cfg.joints**stage.turn
    sequences = len(tasks) * len(ctx.agents) * each
    count = min(len(tasks), pieces * math.ceil(sequences / pieces / cfg.rollout.save_every))
    if count <= 1:
        return [Part(unit, tasks, None)]
    folder = ctx.run.progress(unit)
    return [
        Part(unit, share, folder / f"{index}-of-{count}")
        for index, share in enumerate(split_evenly(tasks, count))
    ]


def _publish(ctx: Context, unit: Unit, trajectories: list[Trajectory]) -> None:
    sampled = unit.stage.kind == "sample"
    tokens = sum(len(item.completion.tokens) for item in trajectories) if sampled else 0
    with ctx.publishing(unit, tokens) as draft:
        write_shard(draft, trajectories, graded=not sampled)
