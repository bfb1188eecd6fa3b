"""Losses and batching on worked examples."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlx import LossBatch
from rlx.algorithms.losses import clipped, staleness_weight, value_loss
from rlx.training.batching import micro_batches, split_by_work
from rlx.training.examples import Example


def policy_loss(logprobs, old, advantages, weight=1, **options):
    weights = weight * torch.ones_like(old)
    batch = LossBatch(logprobs=logprobs, old_logprobs=old, advantages=advantages, staleness_weight=weights)
    return clipped(batch, **options)


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "slope"),
    [(1.25, 2, 2.5, 2.5), (1.5, 2, 2.6, 0), (0.5, 2, 1, 1), (0.75, -2, -1.6, 0), (1.5, -2, -3, -3)],
)
def test_policy_loss(ratio, advantage, gain, slope):
    logprob = torch.tensor([math.log(ratio) - 1], requires_grad=True)
    options = {"clip": 0.2, "clip_high": 0.3, "kl_coef": 0.5}
    loss, statistics = policy_loss(logprob, torch.tensor([-1.0]), torch.tensor([advantage]), **options)
    loss.backward()
    assert loss.item() == pytest.approx(-gain + 0.5 * (1 / ratio - 1 + math.log(ratio)))
    assert logprob.grad.item() == pytest.approx(-slope + 0.5 * (1 - 1 / ratio))
    assert statistics["clip_fraction"].item() == (slope == 0)


@pytest.mark.parametrize(
    ("weight", "cap", "mode", "used"),
    [
        (4, 5.0, "mask", 4),
        (6, 5.0, "mask", 0),
        (6, 5.0, "clamp", 5),
        (6, None, "mask", 6),
        (0.1, 5.0, "mask", 0.1),
    ],
)
def test_a_stale_token_is_weighted_but_clipped_against_the_epochs_start(weight, cap, mode, used):
    logprobs = torch.tensor([1.1, 1.5]).log().requires_grad_()
    behaviour = torch.full((2,), -math.log(weight))
    weights, _ = staleness_weight(torch.zeros(2), behaviour, cap, mode)
    loss, _ = policy_loss(logprobs, torch.zeros(2), torch.ones(2), weights)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.1 * used, -1.2 * used])
    assert logprobs.grad.tolist() == pytest.approx([-1.1 * used, 0])


@pytest.mark.parametrize(
    ("value", "error", "slope"), [(0.1, 0.9, -0.9), (0.5, 0.8, 0), (-0.5, 1.5, -1.5), (2.0, 1.0, 1.0)]
)
def test_value_loss(value, error, slope):
    values = torch.tensor([value], requires_grad=True)
    loss, _ = value_loss(values, old=torch.zeros(1), returns=torch.ones(1), clip=0.2)
    loss.backward()
    assert (loss.item(), values.grad.item()) == pytest.approx((error**2 / 2, slope))


def test_an_extreme_ratio_does_not_overflow():
    loss, _ = policy_loss(torch.tensor([0.0, -200]), torch.tensor([-200.0, 0]), -torch.ones(2), kl_coef=0.01)
    assert loss.isfinite().all()


@given(sizes=st.lists(st.integers(1, 50), max_size=20), ranks=st.integers(1, 6), budget=st.integers(1, 120))
def test_work_is_dealt_once_evenly_and_within_budget(sizes, ranks, budget):
    examples = [
        Example(
            index=i,
            response=i,
            prompt=[i // 4],
            tokens=[],
            views={},
            scored_tokens=0,
            shared_tokens=7,
            own_tokens=size,
        )
        for i, size in enumerate(sizes)
    ]

    def tokens(part):
        return sum(example.own_tokens for example in part) + 7 * len({example.prompt[0] for example in part})

    shares, batches = split_by_work(examples, ranks), micro_batches(examples, budget)
    for parts in (shares, batches):
        assert [example for part in parts for example in part] == examples
    assert all(tokens(share) <= tokens(examples) / ranks + max(sizes, default=0) + 14 for share in shares)
    assert all(len(batch) == 1 or 0 < tokens(batch) <= budget for batch in batches)
