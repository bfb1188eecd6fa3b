import random
from collections import Counter
from dataclasses import replace
from itertools import permutations

import pytest
import torch
from models.specimens import lively_model, slow_logprobs, stock_model
from training.epochs import DECODING, settings
from training.pairings import assert_gradient, assert_resumes_anywhere

from rlx import RlxError
from rlx.algorithms import supervised
from rlx.algorithms.random_order import random_steps
from rlx.models.families.block_diffusion import BlockDiffusion
from rlx.models.families.full_attention import FullAttention
from rlx.training.loop import StepLoop
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion
from rlx.world import World

EXAMPLES = [([40, 41, 42], [50, 51, 0]), ([43] * 6, [52, 53, 54, 55, 56, 57, 0]), ([44] * 4, [58, 59, 60, 0])]


def new_trainer(folder, **fields):
    return Trainer(folder, settings({"micro_batch_tokens": 40}, method="sft", **fields), World(), "float32")


# Blocks of four count from the prompt's start under sdar, and from the response's under full attention.
@pytest.mark.parametrize(
    ("architecture", "fill"),
    [("llama", [0, 0, 0]), ("sdar", [2, 3, 0]), ("llada", [1, 1, 0]), ("Dream", [1, 1, 0])],
)
def test_the_loss_is_the_mean_surprise_at_temperature_one(tmp_path, architecture, fill):
    start = lively_model(tmp_path / "start", architecture, layers=1)
    trainer, model = new_trainer(start, max_grad_norm=0), stock_model(start)
    step = supervised.sft_step(trainer, EXAMPLES, DECODING, random.Random(5))

    rng, logprobs = random.Random(5), []
    for (prompt, solution), extra in zip(EXAMPLES, fill, strict=True):
        tokens = solution + [0] * extra
        order = random_steps(trainer.checkpoint.family, len(tokens), 4, rng)
        if architecture == "sdar":
            # Earlier blocks are seen whole.
            order = [100 * ((len(prompt) + at) // 4) + step for at, step in enumerate(order)]
        shown = Completion(tokens=tokens, step_map=order)
        logprobs.append(slow_logprobs(model, prompt, shown, replace(DECODING, temperature=1.0)))
    loss = -torch.cat(logprobs).mean()
    loss.backward()
    assert (step["loss"], step["tokens"]) == (pytest.approx(loss.item(), rel=1e-5), 14 + sum(fill))
    assert_gradient(trainer, model, tmp_path / "gradient")


@pytest.mark.parametrize("family", [BlockDiffusion(), FullAttention()], ids=str)
def test_every_order_of_a_block_is_as_likely(family):
    rng = random.Random(0)
    maps = [random_steps(family, 6, 3, rng) for _ in range(3000)]
    orders = Counter(tuple(sorted(range(3), key=steps[3:].__getitem__)) for steps in maps)
    assert all(430 < orders[order] < 570 for order in permutations(range(3)))


def test_a_long_canvas_is_revealed_block_after_block_in_eight_steps():
    for seed in range(20):
        steps = random_steps(FullAttention(), 24, 8, random.Random(seed))
        assert set(steps) == set(range(8))
        assert max(steps[:8]) <= min(steps[8:16]) and max(steps[8:16]) <= min(steps[16:])


@pytest.mark.parametrize(("steps", "sizes"), [(2, [3, 4]), (50, [1] * 7)])
def test_an_epoch_uses_each_example_once(tmp_path, monkeypatch, steps, sizes):
    trainer, batches = new_trainer(lively_model(tmp_path, layers=1), steps_per_epoch=steps), []

    def record(trainer, batch, decoding, rng):
        batches.append(batch)
        return {"loss": len(batch), "grad_norm": 2.0, "tokens": 10}

    monkeypatch.setattr(supervised, "sft_step", record)
    examples = [([number], [0]) for number in range(7)]
    metrics = supervised.update_sft(trainer, examples, DECODING, StepLoop(), seed=0)
    used = [example for batch in batches for example in batch]
    assert list(map(len, batches)) == sizes and sorted(used) == examples != used
    count = len(sizes)
    assert metrics == {"loss": 7 / count, "grad_norm": 2, "steps": count, "tokens": 10 * count}
    with pytest.raises(RlxError, match="no examples"):
        supervised.update_sft(trainer, [], DECODING, StepLoop(), seed=0)


def test_an_epoch_resumes_bit_for_bit(tmp_path):
    assert_resumes_anywhere(
        tmp_path,
        [lively_model(tmp_path / "start", layers=1)],
        lambda folder: new_trainer(folder, steps_per_epoch=3),
        lambda trainers, loop: supervised.update_sft(trainers[0], EXAMPLES, DECODING, loop, seed=3),
    )
