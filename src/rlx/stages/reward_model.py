"""Fits a fresh reward model to the pairs so far. Until the next one, its scores are what is trained on."""

from collections.abc import Iterator, Sequence

from rlx.config.sources import REWARD_MODEL
from rlx.plan import Stage, Unit
from rlx.runs.metrics import METRICS
from rlx.runs.publish import discard, publishing, read_json, write_json
from rlx.seeds import derive_seed
from rlx.stages.context import Context
from rlx.stages.material import collected_pairs
from rlx.stages.residents import Learners, write_weights
from rlx.stages.updates import Snapshot, carry_out, saved_progress
from rlx.training.epoch import Progress
from rlx.training.preferences.reward_model import fit, reward_model_settings, score
from rlx.trajectory import Trajectory


def reward_model(ctx: Context, units: Sequence[Unit]) -> None:
    (unit,) = units
    cfg, epoch, last = ctx.cfg, unit.stage.epoch, ctx.agents[-1]
    inputs = ctx.require_inputs(unit)
    if ctx.world.leads:
        discard(ctx.run.reward_weights(epoch))
    saved = saved_progress(ctx, unit)
    pairs, seed = collected_pairs(ctx, unit.stage), derive_seed(cfg.seed, REWARD_MODEL, epoch)

    ctx.residents.rest()
    start = ctx.source(REWARD_MODEL) if REWARD_MODEL in ctx.sources else ctx.model(0, last)
    trainer = ctx.residents.trainer(
        saved / "weights" if saved else start,
        saved / "state" if saved else None,
        reward_model_settings(cfg.trainer),
        last.model.dtype,
        scalar_head=True,
        freeze_backbone=cfg.trainer.preferences.reward_model.freeze_backbone,
        seed=seed,
    )

    def update(learners: Learners, resume: Snapshot) -> Iterator[Progress]:
        return fit(trainer, *_reader(ctx), pairs, cfg.trainer.preferences, seed=seed, resume=resume)

    (metrics,) = carry_out(ctx, unit, {"": trainer}, [update], saved)
    with publishing(ctx.run.reward_weights(epoch), inputs, ctx.world) as draft:
        write_weights({"": trainer}, draft)
    trainer.close()
    if ctx.world.leads:
        with ctx.publishing(unit) as draft:
            write_json(draft / METRICS, {f"reward_model/{key}": value for key, value in metrics.items()})
        discard(ctx.run.progress(unit))


def rescored(ctx: Context, stage: Stage, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Collective. With the rewards of the model that the stage reads; none if that had nothing to learn."""
    (fitted,) = (need for need in stage.needs if need.kind == "reward_model")
    if not read_json(ctx.run.output(*fitted.units) / METRICS)["reward_model/steps"]:
        return []
    weights = ctx.require(ctx.run.reward_weights(fitted.epoch))
    model = ctx.residents.frozen(REWARD_MODEL, weights, ctx.agents[-1].model.dtype, scalar_head=True)
    return score(model, *_reader(ctx), trajectories)


def _reader(ctx: Context) -> tuple[object, list[str]]:
    """The tokenizer, and the agents' names, with which the model reads a joint action."""
    role = REWARD_MODEL if REWARD_MODEL in ctx.sources else ctx.agents[-1].name
    return ctx.tokenizer(role), [agent.name for agent in ctx.agents]
