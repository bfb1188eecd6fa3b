"""Reads what there is to learn from: graded trajectories, solutions and pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlx.config.team import Agent
from rlx.data.task import Task
from rlx.errors import require
from rlx.models.checkpoint import Checkpoint, read_checkpoint
from rlx.models.prompts import encode_prompt, encode_reply, encode_solution
from rlx.plan import Stage
from rlx.runs.shards import read_shard
from rlx.seeds import derive_seed
from rlx.stages.context import Context
from rlx.stages.tasks import as_seen_by, stage_tasks
from rlx.training.preferences.pairs import Pair, collect, replay
from rlx.training.supervised import Solved
from rlx.trajectory import Completion, Trajectory
from rlx.tree import grouped


def graded(ctx: Context, arrays: Iterable[Stage]) -> list[Trajectory]:
    return [item for stage in arrays for unit in stage.units for item in read_shard(ctx.run.output(unit))]


def solved(ctx: Context, agent: Agent, checkpoint: Checkpoint, tasks: Sequence[Task]) -> list[Solved]:
    tokenizer, stop = ctx.tokenizer(agent.name), _stop_id(ctx, agent, checkpoint)
    return [
        (encode_prompt(tokenizer, agent.model.prompt, task), encode_solution(tokenizer, task, stop))
        for task in (as_seen_by(agent, ctx.agents, each) for each in tasks)
    ]


def written_pairs(ctx: Context, stage: Stage) -> list[Pair]:
    """The chosen and rejected replies of the epoch's tasks."""
    (agent,) = ctx.agents
    tokenizer, stop = ctx.tokenizer(agent.name), _stop_id(ctx, agent, _latest(ctx, stage, agent))
    pairs = []
    for task in ctx.table("train").take([position for _, position in stage_tasks(ctx, stage)[0]]):
        assert task.chosen is not None and task.rejected is not None
        prompt = encode_prompt(tokenizer, agent.model.prompt, task)
        chosen, rejected = (encode_reply(tokenizer, text, stop) for text in (task.chosen, task.rejected))
        texts = tokenizer.decode(prompt), task.chosen, task.rejected
        pairs.append(Pair.written(*texts, prompt_ids=prompt, chosen_ids=chosen, rejected_ids=rejected))
    return pairs


def collected_pairs(ctx: Context, stage: Stage) -> list[Pair]:
    """Drawn from the collections that the stage reads. They stay the same until the next collection."""
    cfg, preferences = ctx.cfg, ctx.cfg.trainer.preferences
    by_epoch = grouped((need for need in stage.needs if need.purpose), lambda need: need.epoch)
    collections = []
    for epoch, (own, *others) in by_epoch.items():
        rivals = graded(ctx, others) if others else None
        if rivals and preferences.comparator == "model":
            rivals = _in_own_tokens(ctx, stage, rivals)
        collections.append(collect(graded(ctx, [own]), rivals, preferences, derive_seed(cfg.seed, epoch)))
    return replay(collections, preferences, derive_seed(cfg.seed, max(by_epoch)))


def _in_own_tokens(ctx: Context, stage: Stage, rivals: Sequence[Trajectory]) -> list[Trajectory]:
    """Another model's text, as each agent would have written it."""
    stops = [_stop_id(ctx, agent, _latest(ctx, stage, agent)) for agent in ctx.agents]

    def rewritten(item: Trajectory) -> Completion:
        tokens = encode_reply(ctx.tokenizer(ctx.agents[item.agent].name), item.text, stops[item.agent])
        reason = item.completion.stop_reason
        return Completion(tokens=tokens if reason == "stop" else tokens[:-1], stop_reason=reason)

    return [replace(item, completion=rewritten(item)) for item in rivals]


def _latest(ctx: Context, stage: Stage, agent: Agent) -> Checkpoint:
    assert stage.weights is not None
    return read_checkpoint(ctx.model(stage.weights, agent))


def _stop_id(ctx: Context, agent: Agent, checkpoint: Checkpoint) -> int:
    stop_ids = checkpoint.stop_ids(agent.decoding)
    require(stop_ids, f"{agent.key}decoding.stop_ids", stop_ids, "at least one token, to end written replies")
    # A chat model's config may list the end of a text first, where its tokenizer names the end of a turn.
    own = ctx.tokenizer(agent.name).eos_token_id
    return int(own) if own in stop_ids else stop_ids[0]
