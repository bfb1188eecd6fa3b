"""Gives each completion of a shard its reward and verdict. Imports no torch."""

import logging
from collections import Counter
from collections.abc import Sequence

from rlx.plan import Unit
from rlx.rewards.grader import Attempt, check_grader_errors
from rlx.runs.metrics import TOTALS, total
from rlx.runs.publish import publishing, write_json
from rlx.runs.shards import read_shard, write_shard
from rlx.stages.context import Context
from rlx.stages.tasks import split_of

log = logging.getLogger(__name__)


def grade(ctx: Context, units: Sequence[Unit]) -> None:
    for unit in ctx.world.share(ctx.world.select(units, lambda unit: not ctx.run.published(unit))):
        _grade_shard(ctx, unit)


def _grade_shard(ctx: Context, unit: Unit) -> None:
    inputs = ctx.require_inputs(unit)
    trajectories = read_shard(ctx.run.output(*unit.inputs))
    positions = sorted({item.task for item in trajectories})
    tasks = dict(zip(positions, ctx.tables[split_of(unit.stage)].take(positions), strict=True))
    grades = ctx.grader.grade(
        [
            Attempt(
                task=tasks[item.task],
                prompt=item.prompt,
                text=item.text,
                prompt_ids=item.prompt_ids,
                completion_ids=item.completion.tokens,
                truncated=item.completion.stop_reason == "length",
            )
            for item in trajectories
        ]
    )
    check_grader_errors(grades, ctx.cfg.reward)
    for item, result in zip(trajectories, grades, strict=True):
        item.grade = result

    with publishing(ctx.run.output(unit), inputs) as draft:
        write_shard(draft, trajectories, graded=True)
        if unit.stage.evaluates:
            variants = ctx.cfg.eval_decodings()
            sums = {name: total(item for item in trajectories if item.variant == name) for name in variants}
            write_json(draft / TOTALS, sums)
    log.info("Graded %s: %s.", unit.path, dict(Counter(result.verdict for result in grades)))
