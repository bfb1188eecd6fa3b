"""Turns an epoch's material into the next weights. Epoch 0's train is the supervised warm start."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlx.config.sources import VALUE
from rlx.config.team import Agent
from rlx.plan import Unit
from rlx.runs.checkpoints import CHECKPOINT, prune
from rlx.runs.metrics import METRICS
from rlx.runs.publish import clear_drafts, discard, publishing, write_json
from rlx.seeds import derive_seed
from rlx.stages.context import Context
from rlx.stages.lessons import lesson_for
from rlx.stages.residents import Learners, write_weights
from rlx.stages.updates import carry_out, saved_progress
from rlx.training.config import TrainerConfig
from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(ctx: Context, units: Sequence[Unit]) -> None:
    (unit,) = units
    cfg, epoch, residents = ctx.cfg, unit.stage.epoch, ctx.residents
    inputs = ctx.require_inputs(unit)
    if ctx.world.leads:
        # An extended run is no longer finished, and a requeued job may have got this far before.
        for folder in (ctx.run.final, ctx.run.state(epoch), ctx.run.weights(epoch)):
            discard(folder)
        clear_drafts(ctx.run.epoch(epoch))
    saved = saved_progress(ctx, unit)

    residents.rest()
    learners = residents.take_learners(epoch - 1, lambda: _load_learners(ctx, epoch, saved))
    lesson = lesson_for(ctx, unit)
    learned = lesson.combine(carry_out(ctx, unit, learners, lesson.phases, saved))
    log.info("Epoch %d: %s", epoch, ", ".join(f"{key} {value:.4g}" for key, value in learned.items()))
    prefix = "train/" if epoch else "warm_start/"
    metrics = {prefix + key: value for key, value in (lesson.measured | learned).items()}

    with publishing(ctx.run.weights(epoch), inputs, ctx.world) as draft:
        write_weights(learners, draft)
    # Saved progress is about to go, and may have been the only state for several epochs.
    with_state = epoch > 0 and (bool(saved) or epoch % ctx.state_every == 0 or epoch == cfg.epochs)
    if epoch:
        residents.hold_learners(epoch, learners)
    else:
        for trainer in learners.values():
            trainer.close()
    if with_state:
        residents.save_state()
    if ctx.world.leads:
        with ctx.publishing(unit, learned.get("tokens", 0)) as draft:
            write_json(draft / METRICS, metrics)
            write_json(draft / CHECKPOINT, {"with_state": with_state})
        discard(ctx.run.progress(unit))
        prune(ctx.run, cfg, ctx.graph)


def _load_learners(ctx: Context, epoch: int, saved: Path | None) -> Learners:
    """As they are before `epoch`, or where its saved progress has got to."""
    cfg = ctx.cfg
    if saved:
        checkpoint = saved / "weights", saved / "state"
    elif epoch > 1:
        checkpoint = ctx.require(ctx.run.weights(epoch - 1)), ctx.require(ctx.run.state(epoch - 1))
    else:
        checkpoint = None

    def load(name: str, role: str, agent: Agent, settings: TrainerConfig) -> Trainer:
        if checkpoint:
            weights, state = checkpoint[0] / name, checkpoint[1] / name
        else:
            has_own = epoch == 0 or (role == VALUE and VALUE in ctx.sources)
            weights, state = ctx.source(role) if has_own else ctx.model(0, agent), None
        seed = derive_seed(cfg.seed, role)
        return ctx.residents.trainer(
            weights, state, settings, agent.model.dtype, scalar_head=role == VALUE, seed=seed
        )

    settings = cfg.trainer if epoch else replace(cfg.trainer, lr=cfg.warm_start.lr)
    learners = {agent.folder: load(agent.folder, agent.name, agent, settings) for agent in ctx.agents}
    if epoch and cfg.trainer.value.enabled:
        learners[VALUE] = load(VALUE, VALUE, ctx.agents[0], settings.for_value())
    return learners
