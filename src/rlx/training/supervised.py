"""Supervised training on known solutions, for every family."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlx.errors import RlxError
from rlx.models.traces import Replay
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.batching import split_evenly
from rlx.training.epoch import Progress
from rlx.training.reveal import fill_last_block, random_steps
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion

# A prompt, and its solution ending in the stop token.
Solved = tuple[list[int], list[int]]


class Step(NamedTuple):
    loss: float
    grad_norm: float
    tokens: int


def imitate(
    trainer: Trainer,
    examples: Sequence[Solved],
    decoding: Decoding,
    seed: int,
    resume: dict[str, Any] | None = None,
) -> Iterator[Progress]:
    """Collective. One epoch, which uses each example once and yields after each step."""
    if not examples:
        raise RlxError("Supervised training has no examples. Use a dataset with solutions.")
    shuffled = random.Random(derive_seed(seed, "batches")).sample(examples, len(examples))
    batches = split_evenly(shuffled, min(trainer.cfg.steps_per_epoch, len(shuffled)))
    taken = [Step(*step) for step in resume["steps"]] if resume else []

    def report() -> Progress:
        loss, norm, tokens = map(sum, zip(*taken, strict=True))
        count = len(taken)
        metrics = {"loss": loss / count, "grad_norm": norm / count, "steps": count, "tokens": tokens}
        floats = {name: float(value) for name, value in metrics.items()}
        return Progress(count, len(batches), floats, lambda: {"steps": taken[:count]})

    if len(taken) == len(batches):
        yield report()
    for number in range(len(taken), len(batches)):
        rng = random.Random(derive_seed(seed, "masks", number + 1))
        taken.append(imitation_step(trainer, batches[number], decoding, rng))
        yield report()


def imitation_step(trainer: Trainer, batch: Sequence[Solved], decoding: Decoding, rng: random.Random) -> Step:
    """One step on the mean negative log-probability of the solutions' tokens, at temperature 1."""
    decoding = replace(decoding, temperature=1.0)
    family, responses = trainer.checkpoint.family, []
    for prompt, solution in batch:
        tokens = fill_last_block(family, prompt, solution, decoding.block_size)
        steps = random_steps(family, len(tokens), decoding.block_size, rng)
        responses.append((prompt, Completion(tokens=tokens, step_map=steps)))
    count = sum(len(completion.tokens) for _, completion in responses)
    examples = trainer.measure(responses, decoding, Replay())
    loss, norm = trainer.step(examples, decoding, lambda _, logprobs: -logprobs.sum() / count)
    return Step(loss, norm, count)
