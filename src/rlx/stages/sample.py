"""Draws completions, for training or for evaluation."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx.models.policy import Policy
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import decode
from rlx.plan import Unit
from rlx.runs.publish import discard, is_published, publishing
from rlx.runs.shards import read_shard, write_shard
from rlx.seeds import derive_seed
from rlx.stages.context import Context, Interrupted
from rlx.stages.tasks import split_of, stage_tasks
from rlx.training.batching import split_evenly
from rlx.trajectory import Trajectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """Tasks that one rank samples in one go. A resume divides them in the same way, whatever is done."""

    unit: Unit
    tasks: Sequence[int]
    folder: Path


def sample(ctx: Context, units: Sequence[Unit]) -> None:
    stage = units[0].stage
    assert stage.shards and stage.weights is not None
    todo = ctx.world.select(units, lambda unit: not ctx.run.published(unit))
    inputs = ctx.require_inputs(units[0])
    policy = ctx.policy(stage.weights)

    shards = split_evenly(stage_tasks(ctx, stage), stage.shards)
    # Enough pieces to give every rank the same number, however few shards there are.
    pieces = ctx.world.size // math.gcd(ctx.world.size, len(units))
    parts = {unit: _parts(ctx, unit, shards[unit.shard or 0], pieces) for unit in todo}
    every_part = [part for unit in todo for part in parts[unit]]
    mine = list(ctx.world.share(ctx.world.select(every_part, lambda part: not is_published(part.folder))))
    while mine:
        part = mine.pop(0)
        trajectories = _draw(ctx, policy, part)
        with publishing(part.folder, inputs) as draft:
            write_shard(draft, trajectories, graded=False)
        log.info("Sampled %d completions into %s.", len(trajectories), part.folder.relative_to(ctx.run.path))
        if ctx.warned():
            break
    if ctx.world.any(bool(mine)):
        raise Interrupted

    for unit in ctx.world.share([unit for unit in todo if len(parts[unit]) > 1]):
        with publishing(ctx.run.output(unit), inputs) as draft:
            gathered = [item for part in parts[unit] for item in read_shard(ctx.require(part.folder))]
            write_shard(draft, gathered, graded=False)
        discard(ctx.run.progress(unit))


def _samples_per_task(ctx: Context, unit: Unit) -> int:
    return ctx.cfg.eval.samples if unit.stage.evaluates else ctx.cfg.rollout.group_size


def _parts(ctx: Context, unit: Unit, tasks: Sequence[int], pieces: int) -> list[Part]:
    sequences = len(tasks) * _samples_per_task(ctx, unit)
    count = min(len(tasks), pieces * math.ceil(sequences / pieces / ctx.cfg.rollout.save_every))
    if count <= 1:
        return [Part(unit, tasks, ctx.run.output(unit))]
    folder = ctx.run.progress(unit)
    return [
        Part(unit, share, folder / f"{index}-of-{count}")
        for index, share in enumerate(split_evenly(tasks, count))
    ]


def _draw(ctx: Context, policy: Policy, part: Part) -> list[Trajectory]:
    cfg, stage = ctx.cfg, part.unit.stage
    assert stage.weights is not None
    tasks = dict(zip(part.tasks, ctx.tables[split_of(stage)].take(part.tasks), strict=True))
    prompts = {index: encode_prompt(ctx.tokenizer, cfg.model.prompt, task) for index, task in tasks.items()}
    texts = {index: ctx.tokenizer.decode(prompt) for index, prompt in prompts.items()}
    wanted = [(index, number) for index in tasks for number in range(_samples_per_task(ctx, part.unit))]

    trajectories = []
    for variant, decoding in cfg.eval_decodings().items() if stage.evaluates else [(None, cfg.decoding)]:
        completions = policy.generate(
            [prompts[index] for index, _ in wanted],
            decoding,
            seeds=[derive_seed(cfg.seed, decoding.seed, stage.epoch, variant or "", *key) for key in wanted],
            concurrency=cfg.rollout.concurrency,
        )
        trajectories += [
            Trajectory(
                task=index,
                task_id=str(tasks[index].id),
                sample=number,
                variant=variant,
                prompt_ids=prompts[index],
                completion=completion,
                versions=[stage.weights] * len(completion.tokens),
                prompt=texts[index],
                text=decode(ctx.tokenizer, completion),
            )
            for (index, number), completion in zip(wanted, completions, strict=True)
        ]
    return trajectories
