"""What a training rank holds of an epoch's samples, at the end of a TraceRL update."""

import pickle
import random
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any

import torch
from torch import Tensor

from rlx import Decoding
from rlx.algorithms.method import Method
from rlx.algorithms.policy_gradient import update_policy
from rlx.runs.shards import open_shard, read_shard, write_shard
from rlx.training.config import TrainerConfig
from rlx.training.examples import Example
from rlx.training.loop import StepLoop
from rlx.training.trainer import Trainer
from rlx.trajectory import Trajectory
from rlx.world import World

from .measure import Bench
from .update import STEPS
from .workloads import GROUP, SDAR_4B, STATIC, TINY, graded, random_model

PROMPT, RESPONSE, RESPONSES = 200, 2000, 256


@dataclass(frozen=True)
class _Threads(World):
    def gather(self, value: Any) -> list[Any]:
        barrier, values = self.control
        values[self.rank] = pickle.dumps(value)
        barrier.wait(600)
        found = list(map(pickle.loads, values))
        barrier.wait(600)
        return found


class _Idle(Trainer):
    """Lays out its passes and runs none, so that only the samples take memory. It ends by calling `done`."""

    done: Callable[[], None]

    def _run(self, batch: Sequence[Example], decoding: Decoding, entropy: Any) -> Tensor:
        tokens = sum(len(example.layout(self.checkpoint, decoding).targets) for example in batch)
        return torch.zeros((tokens, 2) if entropy else (tokens,), requires_grad=torch.is_grad_enabled())

    def step(self, *arguments: Any) -> dict[str, float]:
        sums = super().step(*arguments)
        if self._steps_taken == STEPS:
            self.done()
        return sums


def memory(bench: Bench) -> Iterator[str]:
    source = random.Random(0)
    draw = partial(source.choices, range(SDAR_4B.vocab_size))
    prompts = [prompt for _ in range(RESPONSES // GROUP) for prompt in [draw(k=PROMPT)] * GROUP]
    trajectories = graded(prompts, [RESPONSE] * RESPONSES)
    for each in trajectories:
        each.text, each.versions = "word" * RESPONSE, [0] * RESPONSE
        each.completion.tokens = draw(k=RESPONSE)
        each.completion.logprobs = [-source.random() for _ in range(RESPONSE)]
    write_shard(bench.folder, trajectories, graded=True)
    weights = random_model(bench.folder, "sdar", TINY, "float32")
    found = _bytes_a_token(weights, 1, partial(read_shard, bench.folder))
    yield f"a rank that holds every sample and view: {found:.0f} B a token"
    for ranks in (1, 8):
        found = _bytes_a_token(weights, ranks, partial(open_shard, bench.folder, texts=False))
        yield f"each of {ranks} ranks: {found:.0f} B a token"


def _bytes_a_token(weights: Path, ranks: int, read: Callable[[], list[Trajectory]]) -> float:
    """Of Python's and numpy's allocations. The ranks are threads, and this is their mean."""
    cfg, held = TrainerConfig(steps_per_epoch=STEPS, max_logprob_gap=None), []
    control = Barrier(ranks), [None] * ranks
    trainers = [_Idle(weights, cfg, World(), "float32") for _ in range(ranks)]
    ended = Barrier(ranks, lambda: held.append(tracemalloc.get_traced_memory()[0]))

    def run(rank: int) -> None:
        trainer = trainers[rank]
        trainer.world, trainer.done = _Threads(rank, ranks, control=control), partial(ended.wait, 600)
        method = Method(cfg, trainer.checkpoint.family, trainer.checkpoint.own_stop_ids)
        update_policy(trainer, method, read(), STATIC, StepLoop(), epoch=1, seed=0)

    tracemalloc.start()
    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))
    tracemalloc.stop()
    return held[0] / ranks / (RESPONSES * RESPONSE)
