"""Supervised training on known solutions, for every family: as a method of its own, and as a warm start."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from rlx.algorithms.random_order import fill_last_block, random_steps
from rlx.algorithms.replay import replayed
from rlx.errors import RlxError
from rlx.models.loading import load_policy
from rlx.models.policy import Policy
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed, shuffled_for_ever
from rlx.training.config import WarmStartConfig
from rlx.training.loop import Metrics, StepLoop
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion
from rlx.tree import split_evenly
from rlx.world import World

log = logging.getLogger(__name__)

# A prompt, and its solution ending in the stop token.
Solved = tuple[list[int], list[int]]


def sft_step(trainer: Trainer, batch: Sequence[Solved], decoding: Decoding, rng: random.Random) -> Metrics:
    """One step on the mean negative log-probability of the solutions' tokens, at temperature 1."""
    decoding = replace(decoding, temperature=1.0)
    family, responses = trainer.checkpoint.family, []
    for prompt, solution in batch:
        tokens = fill_last_block(family, prompt, solution, decoding.block_size)
        steps = random_steps(family, len(tokens), decoding.block_size, rng)
        responses.append((prompt, Completion(tokens=tokens, step_map=steps)))
    count = sum(len(completion.tokens) for _, completion in responses)
    examples = replayed(trainer, responses, decoding)
    return trainer.step(examples, decoding, lambda _, logprobs: (-logprobs.sum() / count, {}))


def update_sft(
    trainer: Trainer, examples: Sequence[Solved], decoding: Decoding, loop: StepLoop, *, seed: int
) -> Metrics:
    """Collective. One epoch, which uses each example once in each pass."""
    if not examples:
        raise RlxError("Supervised training has no examples. Use a dataset with solutions.")
    shuffled = random.Random(derive_seed(seed, "batches")).sample(examples, len(examples))
    batches = split_evenly(shuffled, min(trainer.cfg.steps_per_epoch, len(shuffled)))
    for step, batch in loop.scheduled(list(enumerate(batches * trainer.cfg.passes, start=1)), [trainer]):
        loop.record(sft_step(trainer, batch, decoding, random.Random(derive_seed(seed, "masks", step))))
    return loop.means() | {"tokens": loop.totals["tokens"]}


def warm_start(
    trainer: Trainer,
    examples: Sequence[Solved],
    cfg: WarmStartConfig,
    decoding: Decoding,
    loop: StepLoop,
    *,
    seed: int,
) -> Metrics:
    """Collective. Steps until there is something to reinforce. Returns the last `loss` and `accuracy`."""
    cfg.check()
    if not examples:
        raise RlxError("The warm start has no examples. Use a dataset with solutions, or no warm start.")
    sampler = None if cfg.target_accuracy is None else load_policy(trainer.checkpoint.folder, trainer.dtype)
    probe = random.Random(derive_seed(seed, "probe")).sample(examples, min(cfg.probe_size, len(examples)))
    stream = shuffled_for_ever(examples, random.Random(derive_seed(seed, "batches")))
    batches = (list(islice(stream, cfg.batch_size)) for _ in range(cfg.steps))
    metrics: Metrics = {}
    for step, batch in loop.steps(enumerate(batches, start=1)):
        sums = sft_step(trainer, batch, decoding, random.Random(derive_seed(seed, "masks", step)))
        loop.record(sums)
        metrics = {"steps": float(step), "loss": sums["loss"]}
        if step % cfg.probe_every == 0 or step == cfg.steps:
            if sampler:
                trainer.copy_weights_to(sampler)
                metrics["accuracy"] = _exact_match(sampler, probe, decoding, trainer.world)
            log.info("Warm start: %s", ", ".join(f"{key} {value:.4g}" for key, value in metrics.items()))
            if cfg.target_accuracy and metrics["accuracy"] >= cfg.target_accuracy:
                return metrics
    if sampler:
        log.warning("The warm start used all its steps before reaching its target accuracy.")
    return metrics


def _exact_match(sampler: Policy, probe: Sequence[Solved], decoding: Decoding, world: World) -> float:
    """The share of the solutions that greedy decoding reproduces."""
    length = max(len(solution) for _, solution in probe)
    if sampler.checkpoint.family.has_canvas:
        # The model sees how long its canvas is, so it gets the one that it was trained on.
        length = max(length, decoding.max_new_tokens)
    decoding = replace(decoding, max_new_tokens=length, temperature=0.0)
    mine = world.share(probe)
    completions = sampler.generate([prompt for prompt, _ in mine], decoding)
    right = sum(
        done.tokens[: len(wanted)] == wanted for done, (_, wanted) in zip(completions, mine, strict=True)
    )
    return sum(world.gather(right)) / len(probe)
