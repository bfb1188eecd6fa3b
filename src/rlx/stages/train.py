"""Turns an epoch's graded samples into the next weights. Epoch 0's train is the supervised warm start."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlx.errors import require
from rlx.models.prompts import encode_prompt, encode_solution
from rlx.plan import Unit
from rlx.runs.checkpoints import CHECKPOINT, prune
from rlx.runs.metrics import METRICS, average, total
from rlx.runs.publish import clear_drafts, discard, publishing, read_json, write_json
from rlx.runs.shards import read_shard
from rlx.seeds import derive_seed
from rlx.stages.context import Context, Interrupted
from rlx.stages.tasks import draw, usable
from rlx.training.epoch import Progress
from rlx.training.reinforce import reinforce
from rlx.training.trainer import Trainer
from rlx.training.warm_start import warm_start

log = logging.getLogger(__name__)

# From a trainer, and a snapshot to resume from, to its steps.
Update = Callable[[Trainer, dict[str, Any] | None], Iterator[Progress]]


def train(ctx: Context, units: Sequence[Unit]) -> None:
    (unit,) = units
    cfg, epoch = ctx.cfg, unit.stage.epoch
    inputs = ctx.require_inputs(unit)
    if ctx.world.leads:
        # An extended run is no longer finished, and a requeued job may have got this far before.
        for folder in (ctx.run.final, ctx.run.state(epoch), ctx.run.weights(epoch)):
            discard(folder)
        clear_drafts(ctx.run.epoch(epoch))
    saved = ctx.world.broadcast(ctx.run.saved_parts(unit))

    if epoch:
        shards = [ctx.run.output(source) for source in unit.inputs if source.stage.name == "grade"]
        trajectories = [item for shard in shards for item in read_shard(shard)]
        seed = derive_seed(cfg.seed, "train", epoch)
        prefix, metrics = "train/", average(total(trajectories), "train/")
        trainer, progress = _carry_out(
            ctx,
            unit,
            saved,
            lambda trainer, resume: reinforce(
                trainer, trajectories, cfg.decoding, epoch=epoch, seed=seed, resume=resume
            ),
        )
        ctx.hold_trainer(epoch, trainer)
    else:
        prefix, metrics = "warm_start/", {}
        trainer, progress = _carry_out(ctx, unit, saved, partial(_warm_start, ctx))
    metrics |= {prefix + key: value for key, value in progress.metrics.items()}
    log.info(
        "Epoch %d: %s", epoch, ", ".join(f"{key} {value:.4g}" for key, value in progress.metrics.items())
    )

    with publishing(ctx.run.weights(epoch), inputs, ctx.world) as draft:
        trainer.save_weights(draft)
    # Saved progress is about to go, and may have been the only state for several epochs.
    with_state = epoch > 0 and (bool(saved) or epoch % ctx.state_every == 0 or epoch == cfg.epochs)
    if with_state:
        ctx.save_state()
    if ctx.world.leads:
        with publishing(ctx.run.output(unit), inputs) as draft:
            write_json(draft / METRICS, metrics)
            write_json(draft / CHECKPOINT, {"with_state": with_state})
        discard(ctx.run.progress(unit))
        prune(ctx.run, cfg, ctx.graph)


def _carry_out(ctx: Context, unit: Unit, saved: list[Path], update: Update) -> tuple[Trainer, Progress]:
    """Take the update's steps, going on from saved progress. On a warning, save progress and stop."""
    epoch, resume = unit.stage.epoch, None
    settings = ctx.cfg.trainer if epoch else replace(ctx.cfg.trainer, lr=ctx.cfg.warm_start.lr)
    if saved:
        folder = ctx.require(saved[-1])
        trainer = ctx.load_trainer(settings, folder / "weights", folder / "state")
        resume = read_json(folder / "update.json")
    else:
        trainer = ctx.take_trainer(epoch - 1) if epoch else ctx.load_trainer(settings, ctx.starting_model())
    for progress in update(trainer, resume):
        if progress.step < progress.steps and ctx.world.any(ctx.warned()):
            _save_progress(ctx, unit, saved, trainer, progress)
            raise Interrupted
    return trainer, progress


def _save_progress(ctx: Context, unit: Unit, older: list[Path], trainer: Trainer, progress: Progress) -> None:
    number = int(older[-1].name) + 1 if older else 1
    with publishing(ctx.run.progress(unit) / f"{number:06d}", ctx.run.input_ids(unit), ctx.world) as draft:
        for name, save in (("weights", trainer.save_weights), ("state", trainer.save_state)):
            (draft / name).mkdir(exist_ok=True)
            save(draft / name)
        snapshot = progress.snapshot()
        if ctx.world.leads:
            write_json(draft / "update.json", snapshot)
    if ctx.world.leads:
        for folder in older:
            discard(folder)
    log.info("Saved progress, with %d of %d optimiser steps taken.", progress.step, progress.steps)


def _warm_start(ctx: Context, trainer: Trainer, resume: dict[str, Any] | None) -> Iterator[Progress]:
    cfg = ctx.cfg
    seed = derive_seed(cfg.seed, "warm start")
    positions = usable(ctx, "train")
    # No more than it can get through, so that a large dataset need not fit in memory.
    chosen = positions[draw(len(positions), cfg.warm_start.steps * cfg.warm_start.batch_size, seed, epoch=1)]
    stop_ids = trainer.checkpoint.stop_ids(cfg.decoding)
    require(stop_ids, "decoding.stop_ids", stop_ids, "at least one token, to end the warm start's solutions")
    examples = [
        (
            encode_prompt(ctx.tokenizer, cfg.model.prompt, task),
            encode_solution(ctx.tokenizer, task, stop_ids[0]),
        )
        for task in ctx.tables["train"].take(sorted(chosen.tolist()))
    ]
    return warm_start(trainer, examples, cfg.warm_start, cfg.decoding, seed, resume)
