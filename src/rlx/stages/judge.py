"""Has the judge score every chunk of the responses that will be trained on."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from rlx.plan import Unit
from rlx.rewards import process
from rlx.runs.totals import annotated
from rlx.seeds import derive_seed
from rlx.serving.judge import Judge
from rlx.stages.context import Context
from rlx.stages.parts import Part, work_in_parts
from rlx.stages.tasks import read_tasks
from rlx.training.advantages import trained
from rlx.trajectory import Trajectory

# Characters to keep from the end of each reply, where its verdict is.
_KEPT = 200


def judge(ctx: Context, units: Sequence[Unit]) -> None:
    model, drivers = ctx.residents.judge()
    work_in_parts(ctx, units, drivers, partial(_judge_part, ctx, model))


def _judge_part(ctx: Context, model: Judge | None, part: Part) -> list[Trajectory]:
    assert model
    cfg, stage = ctx.cfg, part.unit.stage
    trajectories, tasks = part.earlier(ctx), read_tasks(ctx, stage, part.tasks)
    decode = partial(ctx.tokenizer(ctx.agents[0].name).decode, skip_special_tokens=True)
    chosen = [
        (item, process.questions(tasks[None, item.task], item, decode, cfg.reward))
        for item in trained(trajectories, cfg.trainer)
    ]
    count = cfg.reward.process.verdicts
    asked = [
        (question, derive_seed(cfg.seed, "judge", stage.epoch, item.task, item.sample, chunk, number))
        for item, questions in chosen
        for chunk, question in enumerate(questions)
        for number in range(count)
    ]
    replies = iter(model.ask([question for question, _ in asked], [seed for _, seed in asked]))
    for item, questions in chosen:
        _score(ctx, item, [list(islice(replies, count)) for _ in questions])
    return trajectories


def _score(ctx: Context, item: Trajectory, chunks: list[list[str | None]]) -> None:
    reward = ctx.cfg.reward
    outcome = process.outcome(item, reward)
    scores = [process.chunk_score([reply or "" for reply in replies], outcome) for replies in chunks]
    item.chunk_scores = [
        score + reward.jitter * derive_seed("jitter", item.task_id, item.text, chunk) / 2**63
        for chunk, (score, _) in enumerate(scores)
    ]
    counts = {
        "judge/verdicts": sum(map(len, chunks)),
        "judge/unreadable": sum(unreadable for _, unreadable in scores),
        "judge/unanswered": sum(replies.count(None) for replies in chunks),
    }
    endings = [[reply and reply[-_KEPT:] for reply in replies] for replies in chunks]
    item.grade = annotated(item.grade, counts=counts, judge=endings)
