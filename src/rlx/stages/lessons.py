"""What a train stage teaches under each `trainer.method`: its material, and the updates to make from it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import torch

from rlx.config.sources import VALUE
from rlx.config.team import Agent
from rlx.errors import RlxError
from rlx.plan import Stage, Unit
from rlx.runs.publish import discard
from rlx.runs.totals import training_metrics
from rlx.seeds import derive_seed
from rlx.serving.sampler import uses_vllm
from rlx.stages import material
from rlx.stages.context import Context
from rlx.stages.residents import Learners
from rlx.stages.reward_model import rescored
from rlx.stages.tasks import draw, stage_tasks, usable
from rlx.stages.updates import Metrics, Phase, Snapshot
from rlx.training.epoch import Progress
from rlx.training.preferences.dpo import prefer
from rlx.training.reinforce import reinforce
from rlx.training.scorer import Scorer
from rlx.training.supervised import imitate
from rlx.training.warm_start import warm_start

log = logging.getLogger(__name__)

# How agents' metrics make the team's, where it is not by their mean.
_TEAM: dict[str, Callable[[list[float]], float]] = {"steps": max, "staleness": max, "tokens": sum}
_NOTHING = {"loss": 0.0, "grad_norm": 0.0, "steps": 0.0}


@dataclass(frozen=True)
class Lesson:
    phases: Sequence[Phase]
    # From each phase's metrics to the epoch's.
    combine: Callable[[list[Metrics]], Metrics]
    # What the material itself shows.
    measured: Metrics = field(default_factory=dict)


def lesson_for(ctx: Context, unit: Unit) -> Lesson:
    if unit.stage.epoch == 0:
        return _warm_start(ctx)
    lessons = {"rl": _rewards, "rlhf": _rewards, "sft": _solutions, "dpo": _preferences}
    return lessons[ctx.cfg.trainer.method](ctx, unit.stage)


def _rewards(ctx: Context, stage: Stage) -> Lesson:
    cfg = ctx.cfg
    trajectories = material.graded(ctx, [need for need in stage.needs if need.shards])
    measured = training_metrics(trajectories, cfg)
    _check_judge(ctx, stage, measured)
    if cfg.trainer.method == "rlhf":
        trajectories = rescored(ctx, stage, trajectories)
        if not trajectories:
            log.warning("No learning signal: the reward model had no pairs. No step is taken.")
            return Lesson([], lambda _: _NOTHING, measured)
        measured["model_reward"] = fmean(item.grade.reward for item in trajectories if item.grade)
    drawn_by = cfg.sampled_weights(stage.epoch)

    def update(agent: Agent, learners: Learners, resume: Snapshot) -> Iterator[Progress]:
        family = agent.model.family
        # vLLM loads weights by itself, so it is checked against those that it should have had.
        checked = cfg.trainer.max_logprob_gap and uses_vllm(cfg.engine, family, torch.cuda.is_available())
        needed = checked or not cfg.trainer.replays_exactly(family, agent.decoding)
        lags = drawn_by < stage.epoch - 1 and needed
        behaviour = (
            ctx.residents.frozen("behaviour", ctx.model(drawn_by, agent), agent.model.dtype) if lags else None
        )
        return reinforce(
            learners[agent.folder],
            trajectories,
            agent.decoding,
            epoch=stage.epoch,
            seed=derive_seed(cfg.seed, "train", stage.epoch),
            agent=ctx.agents.index(agent),
            value=learners.get(VALUE),
            reference=_reference(ctx, agent) if cfg.trainer.needs_reference else None,
            behaviour=behaviour,
            chunk_tokens=cfg.reward.process.chunk_tokens if cfg.reward.process.enabled else None,
            resume=resume,
        )

    return _for_each_agent(ctx, update, measured)


def _preferences(ctx: Context, stage: Stage) -> Lesson:
    cfg, agents = ctx.cfg, ctx.agents
    pairs = material.collected_pairs(ctx, stage) if cfg.collects_pairs else material.written_pairs(ctx, stage)
    fresh = [need for need in stage.needs if need.purpose == "pair" and need.epoch == stage.epoch]

    def update(learners: Learners, resume: Snapshot) -> Iterator[Progress]:
        return prefer(
            [learners[agent.folder] for agent in agents],
            pairs,
            [agent.decoding for agent in agents],
            seed=derive_seed(cfg.seed, "train", stage.epoch),
            references=[_reference(ctx, agent) for agent in agents]
            if cfg.trainer.preferences.reference
            else None,
            resume=resume,
        )

    def by_name(phases: list[Metrics]) -> Metrics:
        """`prefer` puts an agent's number before its own metrics."""
        named = {}
        for key, value in phases[0].items():
            number, _, name = key.rpartition("/")
            named[f"{agents[int(number)].name}/{name}" if number and len(agents) > 1 else name] = value
        return named

    return Lesson([update], by_name, training_metrics(material.graded(ctx, fresh), cfg) if fresh else {})


def _solutions(ctx: Context, stage: Stage) -> Lesson:
    tasks = ctx.table("train").take([position for _, position in stage_tasks(ctx, stage)[0]])
    seed = derive_seed(ctx.cfg.seed, "train", stage.epoch)

    def update(agent: Agent, learners: Learners, resume: Snapshot) -> Iterator[Progress]:
        trainer = learners[agent.folder]
        return imitate(
            trainer, material.solved(ctx, agent, trainer.checkpoint, tasks), agent.decoding, seed, resume
        )

    return _for_each_agent(ctx, update)


def _warm_start(ctx: Context) -> Lesson:
    cfg, positions = ctx.cfg.warm_start, usable(ctx, "train")
    seed = derive_seed(ctx.cfg.seed, "warm start")
    # No more than it can get through, so that a large dataset need not fit in memory.
    chosen = positions[draw(len(positions), cfg.steps * cfg.batch_size, seed, epoch=1)]
    tasks = ctx.table("train").take(sorted(chosen.tolist()))

    def update(agent: Agent, learners: Learners, resume: Snapshot) -> Iterator[Progress]:
        trainer = learners[agent.folder]
        examples = material.solved(ctx, agent, trainer.checkpoint, tasks)
        return warm_start(trainer, examples, cfg, agent.decoding, seed, resume)

    return _for_each_agent(ctx, update)


def _for_each_agent(
    ctx: Context,
    update: Callable[[Agent, Learners, Snapshot], Iterator[Progress]],
    measured: Metrics | None = None,
) -> Lesson:
    def combine(own: list[Metrics]) -> Metrics:
        if len(own) == 1:
            return own[0]
        shared = [key for key in own[0] if all(key in each for each in own)]
        team = {key: float(_TEAM.get(key, fmean)([each[key] for each in own])) for key in shared}
        pairs = zip(ctx.agents, own, strict=True)
        return team | {f"{agent.name}/{key}": value for agent, each in pairs for key, value in each.items()}

    return Lesson([partial(update, agent) for agent in ctx.agents], combine, measured or {})


def _reference(ctx: Context, agent: Agent) -> Scorer:
    return ctx.residents.frozen(f"reference of {agent.name}", ctx.model(0, agent), agent.model.dtype)


def _check_judge(ctx: Context, stage: Stage, measured: Metrics) -> None:
    if not (verdicts := measured.get("judge/verdicts")):
        return
    if measured["judge/unanswered"] == verdicts:
        # Every rank has read them. With these gone, a resume asks again.
        ctx.world.barrier()
        for unit in (unit for need in stage.needs if need.kind == "judge" for unit in need.units):
            discard(ctx.run.output(unit))
        raise RlxError(
            "The judge answered none of this epoch's questions: it withheld every reply, or they were too "
            "long for it. Check the endpoint and resume, or start a new run with a higher "
            "judge.model.max_prompt_tokens."
        )
    if (unreadable := measured["judge/unreadable"]) > verdicts / 2:
        log.warning("%d of %d verdicts were unreadable, so outcomes took their place.", unreadable, verdicts)
