"""Supervised training on known solutions, so that reinforcement learning has something to reinforce."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from rlx.errors import RlxError
from rlx.models.loading import load_policy
from rlx.models.policy import Policy
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.config import TrainerConfig, WarmStartConfig
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion
from rlx.world import World

log = logging.getLogger(__name__)

# A prompt, and its solution ending in the stop token.
Solved = tuple[list[int], list[int]]


def warm_start(
    weights: Path,
    examples: Sequence[Solved],
    cfg: WarmStartConfig,
    trainer_cfg: TrainerConfig,
    decoding: Decoding,
    world: World,
    dtype: str,
    seed: int,
    out: Path,
) -> dict[str, float]:
    """Collective. Writes weights to `out`; returns `steps`, the last `loss`, and `accuracy` if probed."""
    cfg.check()
    if not examples:
        raise RlxError("The warm start has no examples. Use a dataset with solutions, or no warm start.")
    trainer = Trainer(weights, replace(trainer_cfg, lr=cfg.lr), world, dtype)
    greedy = replace(decoding, temperature=0.0)
    sampler = None if cfg.target_accuracy is None else load_policy(weights, dtype)
    probe = random.Random(derive_seed(seed, "probe")).sample(examples, min(cfg.probe_size, len(examples)))
    rng = random.Random(derive_seed(seed, "batches"))
    stream = _shuffled_for_ever(examples, rng)
    metrics = {"steps": 0.0}
    for step in range(1, cfg.steps + 1):
        batch = list(islice(stream, cfg.batch_size))
        metrics |= {"steps": float(step), "loss": _imitate(trainer, batch, greedy, rng)}
        if step % cfg.probe_every and step < cfg.steps:
            continue
        if sampler is None or cfg.target_accuracy is None:
            log.info("Warm start, step %d: loss %.3f", step, metrics["loss"])
            continue
        trainer.copy_weights_to(sampler)
        metrics["accuracy"] = accuracy = _exact_match(sampler, probe, greedy, world)
        log.info("Warm start, step %d: loss %.3f, accuracy %.0f%%", step, metrics["loss"], 100 * accuracy)
        if accuracy >= cfg.target_accuracy:
            break
        if step == cfg.steps:
            log.warning("The warm start used all its steps before reaching its target accuracy.")
    out.mkdir(parents=True, exist_ok=True)
    trainer.save_weights(out)
    return metrics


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
        pairs.append((prompt, completion))
    count = sum(len(completion.tokens) for _, completion in pairs)
    loss, _ = trainer.step(
        trainer.measure(pairs, decoding), decoding, lambda _, logprobs: -logprobs.sum() / count
    )
    return loss


def _exact_match(sampler: Policy, probe: Sequence[Solved], decoding: Decoding, world: World) -> float:
    decoding = replace(decoding, max_new_tokens=max(len(solution) for _, solution in probe))
    mine = world.share(probe)
    completions = sampler.generate([prompt for prompt, _ in mine], decoding)
    right = sum(
        done.tokens[: len(wanted)] == wanted for done, (_, wanted) in zip(completions, mine, strict=True)
    )
    return sum(world.gather(right)) / len(probe)
