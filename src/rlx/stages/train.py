"""Turns an epoch's graded samples into the next weights. Epoch 0's train is the supervised warm start."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rlx.errors import require
from rlx.models.checkpoint import read_checkpoint
from rlx.models.prompts import encode_prompt, encode_solution
from rlx.plan import Unit
from rlx.runs.checkpoints import prune
from rlx.runs.metrics import METRICS, average, total
from rlx.runs.publish import clear_drafts, discard, publishing, read_json, write_json
from rlx.runs.shards import read_shard
from rlx.seeds import derive_seed
from rlx.stages.context import Context, Interrupted
from rlx.stages.tasks import draw, usable
from rlx.training.epoch import Progress
from rlx.training.trainer import Trainer
from rlx.training.warm_start import warm_start

log = logging.getLogger(__name__)


def train(ctx: Context, units: Sequence[Unit]) -> None:
    (unit,) = units
    epoch = unit.stage.epoch
    inputs = ctx.require_inputs(unit)
    if ctx.world.leads:
        # A requeued job may have got this far before. Until the stage is published, these do not count.
        discard(ctx.run.state(epoch))
        discard(ctx.run.weights(epoch))
        clear_drafts(ctx.run.epoch(epoch))
    metrics = _reinforce(ctx, unit, inputs) if epoch else _warm_start(ctx, inputs)
    if ctx.world.leads:
        with publishing(ctx.run.output(unit), inputs) as draft:
            write_json(draft / METRICS, metrics)
        discard(ctx.run.progress(unit))
        prune(ctx.run, ctx.cfg, ctx.graph)


def _reinforce(ctx: Context, unit: Unit, inputs: dict[str, str]) -> dict[str, float]:
    cfg, epoch = ctx.cfg, unit.stage.epoch
    shards = [ctx.run.output(source) for source in unit.inputs if source.stage.name == "grade"]
    trajectories = [item for shard in shards for item in read_shard(shard)]
    saved = ctx.world.broadcast(ctx.run.saved_parts(unit))
    if saved:
        folder = ctx.require(saved[-1])
        trainer, resume = (
            ctx.load_trainer(folder / "weights", folder / "state"),
            read_json(folder / "update.json"),
        )
    else:
        trainer, resume = ctx.take_trainer(epoch - 1), None

    for progress in trainer.update(trajectories, cfg.decoding, derive_seed(cfg.seed, "train", epoch), resume):
        if progress.step < progress.steps and ctx.world.any(ctx.warned()):
            _save_progress(ctx, unit, inputs, trainer, progress, saved)
            raise Interrupted
    log.info(
        "Epoch %d: %s", epoch, ", ".join(f"{key} {value:.4g}" for key, value in progress.metrics.items())
    )

    with publishing(ctx.run.weights(epoch), inputs, ctx.world) as draft:
        trainer.save_weights(draft)
    ctx.hold_trainer(epoch, trainer)
    # Saved progress is about to go, and may have been the only state for several epochs.
    if saved or epoch % ctx.state_every == 0 or epoch == cfg.epochs:
        ctx.save_state()
    return average(total(trajectories), "train/") | {
        f"train/{key}": value for key, value in progress.metrics.items()
    }


def _save_progress(
    ctx: Context, unit: Unit, inputs: dict[str, str], trainer: Trainer, progress: Progress, older: list[Path]
) -> None:
    with publishing(ctx.run.progress(unit) / f"step-{progress.step:06d}", inputs, ctx.world) as draft:
        for name, save in (("weights", trainer.save_weights), ("state", trainer.save_state)):
            (draft / name).mkdir(exist_ok=True)
            save(draft / name)
        snapshot = progress.snapshot()
        if ctx.world.leads:
            write_json(draft / "update.json", snapshot)
    for folder in older if ctx.world.leads else ():
        discard(folder)
    log.info("Saved after optimiser step %d of %d.", progress.step, progress.steps)


def _warm_start(ctx: Context, inputs: dict[str, str]) -> dict[str, float]:
    cfg, source = ctx.cfg, ctx.starting_model()
    seed = derive_seed(cfg.seed, "warm start")
    positions = usable(ctx, "train")
    # No more than it can get through, so that a large dataset need not fit in memory.
    chosen = positions[draw(len(positions), cfg.warm_start.steps * cfg.warm_start.batch_size, seed, epoch=1)]
    stop_ids = read_checkpoint(source).stop_ids(cfg.decoding)
    require(
        stop_ids, "decoding.stop_ids", stop_ids, "at least one token for the warm start to end solutions with"
    )
    examples = [
        (
            encode_prompt(ctx.tokenizer, cfg.model.prompt, task),
            encode_solution(ctx.tokenizer, task, stop_ids[0]),
        )
        for task in ctx.tables["train"].take(sorted(chosen.tolist()))
    ]
    with publishing(ctx.run.weights(0), inputs, ctx.world) as draft:
        metrics = warm_start(
            source,
            examples,
            cfg.warm_start,
            cfg.trainer,
            cfg.decoding,
            ctx.world,
            cfg.model.dtype,
            seed,
            draft,
        )
    return {f"warm_start/{key}": value for key, value in metrics.items()}
