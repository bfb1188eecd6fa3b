"""Asks the judge, as an expert, for the edits that are each agent's feedback."""

from collections.abc import Sequence
from functools import partial

from rlx.plan import Unit
from rlx.rewards import expert
from rlx.runs.totals import annotated
from rlx.seeds import derive_seed
from rlx.serving.judge import Judge
from rlx.stages.context import Context
from rlx.stages.grade import attempts_of
from rlx.stages.parts import Part, work_in_parts
from rlx.trajectory import Trajectory
from rlx.tree import actions_of


def advise(ctx: Context, units: Sequence[Unit]) -> None:
    model, drivers = ctx.residents.judge()
    work_in_parts(ctx, units, drivers, partial(_advise_part, ctx, model))


def _advise_part(ctx: Context, model: Judge | None, part: Part) -> list[Trajectory]:
    assert model
    cfg, stage, trajectories = ctx.cfg, part.unit.stage, part.earlier(ctx)
    actions = [action for action in actions_of(trajectories) if action[0].feedback is not None]
    attempts = attempts_of(ctx, stage, actions)
    places = [
        (stage.name, stage.epoch, item.dataset or "", item.variant or "", item.task, item.joint)
        for item, *_ in actions
    ]
    edits: list[list[str] | None] = [None] * len(actions)
    for number in range(expert.TRIES):
        left = [index for index, found in enumerate(edits) if found is None]
        questions = [expert.expert_question(attempts[index]) for index in left]
        replies = model.ask(questions, [derive_seed(cfg.seed, *places[index], number) for index in left])
        for index, reply in zip(left, replies, strict=True):
            edits[index] = expert.read_edits(reply or "", attempts[index], cfg.feedback)

    for action, attempt, found in zip(actions, attempts, edits, strict=True):
        grade = annotated(
            action[0].grade, counts={"expert/asked": 1, "expert/unreadable": int(found is None)}
        )
        for item, message in zip(action, found or expert.no_edits(attempt), strict=True):
            item.grade, item.feedback = grade, message
    return trajectories
