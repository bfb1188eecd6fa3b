"""Supervised steps before the first epoch, so that reinforcement learning has something to reinforce."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from rlx.errors import RlxError
from rlx.models.loading import load_policy
from rlx.models.policy import Policy
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.config import WarmStartConfig
from rlx.training.epoch import Progress
from rlx.training.supervised import Solved, imitation_step
from rlx.training.trainer import Trainer
from rlx.world import World

log = logging.getLogger(__name__)


def warm_start(
    trainer: Trainer,
    examples: Sequence[Solved],
    cfg: WarmStartConfig,
    decoding: Decoding,
    seed: int,
    resume: dict[str, Any] | None = None,
) -> Iterator[Progress]:
    """Collective. Yields after each step, with the metrics `steps`, `loss`, and `accuracy` once probed."""
    cfg.check()
    if not examples:
        raise RlxError("The warm start has no examples. Use a dataset with solutions, or no warm start.")
    greedy = replace(decoding, temperature=0.0)
    sampler = None if cfg.target_accuracy is None else load_policy(trainer.checkpoint.folder, trainer.dtype)
    probe = random.Random(derive_seed(seed, "probe")).sample(examples, min(cfg.probe_size, len(examples)))
    metrics = dict(resume or {"steps": 0.0})
    taken = int(metrics["steps"])
    stream = _shuffled_for_ever(examples, random.Random(derive_seed(seed, "batches")))
    stream = islice(stream, taken * cfg.batch_size, None)
    for step in range(taken + 1, cfg.steps + 1):
        batch, rng = list(islice(stream, cfg.batch_size)), random.Random(derive_seed(seed, "masks", step))
        metrics = metrics | {"steps": float(step), "loss": imitation_step(trainer, batch, decoding, rng).loss}
        reached = False
        if step % cfg.probe_every == 0 or step == cfg.steps:
            if sampler and cfg.target_accuracy:
                trainer.copy_weights_to(sampler)
                metrics["accuracy"] = _exact_match(sampler, probe, greedy, trainer.world)
                reached = metrics["accuracy"] >= cfg.target_accuracy
            log.info("Warm start: %s", ", ".join(f"{key} {value:.4g}" for key, value in metrics.items()))
        yield Progress(step, step if reached else cfg.steps, metrics, metrics.copy)
        if reached:
            return
    if sampler:
        log.warning("The warm start used all its steps before reaching its target accuracy.")


def _shuffled_for_ever(examples: Sequence[Solved], rng: random.Random) -> Iterator[Solved]:
    while True:
        yield from rng.sample(examples, len(examples))


def _exact_match(sampler: Policy, probe: Sequence[Solved], decoding: Decoding, world: World) -> float:
    length = max(len(solution) for _, solution in probe)
    if sampler.checkpoint.family == "full_attention":
        # The model sees how long its canvas is, so it gets the one that it was trained on.
        length = max(length, decoding.max_new_tokens)
    decoding = replace(decoding, max_new_tokens=length)
    mine = world.share(probe)
    completions = sampler.generate([prompt for prompt, _ in mine], decoding)
    right = sum(
        done.tokens[: len(wanted)] == wanted for done, (_, wanted) in zip(completions, mine, strict=True)
    )
    return sum(world.gather(right)) / len(probe)
