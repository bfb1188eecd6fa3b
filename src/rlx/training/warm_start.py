"""Supervised training on known solutions, so that reinforcement learning has something to reinforce."""

import logging
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from rlx.errors import RlxError
from rlx.models.loading import load_policy
from rlx.models.policy import Policy
from rlx.models.traces import Replay
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.config import WarmStartConfig
from rlx.training.epoch import Progress
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion
from rlx.world import World

log = logging.getLogger(__name__)

# A prompt, and its solution ending in the stop token.
Solved = tuple[list[int], list[int]]
# The most steps in which a full-attention model sees a solution revealed. Each costs a whole canvas.
_CANVAS_STEPS = 8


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
        metrics = metrics | {"steps": float(step), "loss": _imitate(trainer, batch, greedy, rng)}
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


def _imitate(trainer: Trainer, batch: Sequence[Solved], decoding: Decoding, rng: random.Random) -> float:
    """One step on the mean negative log-probability of the solutions' tokens."""
    pairs = []
    for prompt, solution in batch:
        completion = Completion(tokens=solution)
        if trainer.checkpoint.family == "block_diffusion":
            # Stop tokens fill the last block. Revealing it in a random order trains every mask rate at once.
            tokens = solution + solution[-1:] * (-(len(prompt) + len(solution)) % decoding.block_size)
            completion = Completion(tokens=tokens, step_map=rng.sample(range(len(tokens)), len(tokens)))
        elif trainer.checkpoint.family == "full_attention":
            completion = _reveal_canvas(solution, decoding.block_size, rng)
        pairs.append((prompt, completion))
    count = sum(len(completion.tokens) for _, completion in pairs)
    loss, _ = trainer.step(
        trainer.measure(pairs, decoding, Replay()), decoding, lambda _, logprobs: -logprobs.sum() / count
    )
    return loss


def _reveal_canvas(solution: list[int], block_size: int, rng: random.Random) -> Completion:
    """Block after block, each in a random order, with steps that begin at random places in that order."""
    tokens = solution + solution[-1:] * (-len(solution) % block_size)
    starts = range(0, len(tokens), block_size)
    turns = [start + turn for start in starts for turn in rng.sample(range(block_size), block_size)]
    cuts = sorted(rng.sample(range(1, len(tokens)), min(_CANVAS_STEPS, len(tokens)) - 1))
    return Completion(tokens=tokens, step_map=[bisect_right(cuts, turn) for turn in turns])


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
