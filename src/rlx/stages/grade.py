"""Joins a shard's completions into joint actions, with their rewards and feedback. Imports no torch."""

import logging
from collections import Counter
from collections.abc import Sequence

from rlx.plan import Stage, Unit
from rlx.rewards.attempt import Attempt, Member
from rlx.rewards.grader import check_grader_errors
from rlx.runs.metrics import TOTALS
from rlx.runs.publish import write_json
from rlx.runs.shards import read_shard, write_shard
from rlx.runs.totals import evaluation_totals
from rlx.stages.context import Context
from rlx.stages.tasks import read_tasks
from rlx.tree import Action, continuing, join

log = logging.getLogger(__name__)


def grade(ctx: Context, units: Sequence[Unit]) -> None:
    for unit in ctx.world.share(ctx.world.select(units, lambda unit: not ctx.run.published(unit))):
        _grade_shard(ctx, unit)


def _grade_shard(ctx: Context, unit: Unit) -> None:
    cfg, stage = ctx.cfg, unit.stage
    ctx.require_inputs(unit)
    sampled, *earlier = (read_shard(ctx.run.output(source)) for source in unit.inputs)
    actions = join(sampled, crossed=cfg.team.joint == "cross" and not stage.evaluates)
    grades = ctx.grader.grade(attempts_of(ctx, stage, actions))
    check_grader_errors(grades, cfg.reward)
    for action, result in zip(actions, grades, strict=True):
        for item in action:
            item.grade = result
    if stage.turn + 1 < cfg.rollout.turns:
        _give_feedback(
            ctx, stage, actions if stage.evaluates else continuing(actions, cfg.rollout.stop_above)
        )

    trajectories = [item for action in actions for item in action]
    with ctx.publishing(unit) as draft:
        write_shard(draft, trajectories, graded=True)
        if stage.scores:
            every_turn = [item for turn in (*earlier, trajectories) for item in turn]
            write_json(draft / TOTALS, evaluation_totals(every_turn, cfg))
    log.info("Graded %s: %s.", unit.path, dict(Counter(result.verdict for result in grades)))


def _give_feedback(ctx: Context, stage: Stage, actions: Sequence[Action]) -> None:
    if ctx.cfg.asks_expert:
        # Marks them for the advise stage.
        messages = [[""] * len(action) for action in actions]
    else:
        grades = [action[0].grade for action in actions if action[0].grade]
        messages = ctx.grader.feedback(attempts_of(ctx, stage, actions), grades)
    for action, told in zip(actions, messages, strict=True):
        for item, message in zip(action, told, strict=True):
            item.feedback = message


def attempts_of(ctx: Context, stage: Stage, actions: Sequence[Action]) -> list[Attempt]:
    tasks = read_tasks(ctx, stage, ((action[0].dataset, action[0].task) for action in actions))

    def attempt(action: Action) -> Attempt:
        team = [
            Member(agent.name, item.prompt, item.text, item.prompt_ids, item.completion.tokens)
            for agent, item in zip(ctx.agents, action, strict=True)
        ]
        last = action[-1]
        return Attempt(
            task=tasks[last.dataset, last.task],
            prompt=last.prompt,
            text=last.text,
            prompt_ids=last.prompt_ids,
            completion_ids=last.completion.tokens,
            truncated=any(item.completion.stop_reason == "length" for item in action),
            team=tuple(team) if len(team) > 1 else (),
        )

    return [attempt(action) for action in actions]
