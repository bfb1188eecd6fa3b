"""Advantages, losses and batching on worked examples."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlx import Completion, RlxError
from rlx.models.traces import Trace
from rlx.training.advantages import group_advantages, select_groups
from rlx.training.batching import Example, micro_batches, split_by_work
from rlx.training.config import TrainerConfig
from rlx.training.losses import policy_loss
from rlx.trajectory import Grade, Trajectory


def group(task, rewards):
    """A reward of None is a grader's failure."""
    return [
        Trajectory(
            task=task,
            task_id=str(task),
            sample=sample,
            prompt_ids=[1],
            completion=Completion(tokens=[2]),
            grade=Grade(
                reward=reward or 0, correct=reward == 1, verdict="grader_error" if reward is None else "wrong"
            ),
        )
        for sample, reward in enumerate(rewards)
    ]


def test_advantages():
    assert group_advantages([0, 4], "none") == [-2, 2]
    assert group_advantages([0, 4], "population_std") == [-1, 1]
    assert group_advantages([0, 4], "sample_std")[1] == pytest.approx(2 / (math.sqrt(8) + 1e-4))
    assert group_advantages([3], "sample_std") == [0]
    assert group_advantages([0.1 + 0.2, 0.3], "population_std") == [0, 0]


def test_which_groups_are_kept():
    trajectories = (
        group(0, [1, 1]) + group(1, [1, 0, 0, 0, 0]) + group(2, [1] + [0] * 5) + group(3, [1, None])
    )

    def kept(**settings):
        return [
            (members[0][0].task, len(members))
            for members in select_groups(trajectories, TrainerConfig(**settings))
        ]

    assert kept() == [(1, 5), (2, 6)]
    assert kept(min_group_accuracy=0.2, max_group_accuracy=0.8) == [(1, 5)]
    assert kept(drop_constant_groups=False) == [(0, 2), (1, 5), (2, 6), (3, 1)]
    with pytest.raises(RlxError, match="no finite reward"):
        select_groups(group(0, [1, math.nan]), TrainerConfig())


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "slope"),
    [(1.25, 2, 2.5, 2.5), (1.5, 2, 2.6, 0), (0.5, 2, 1, 1), (0.75, -2, -1.6, 0), (1.5, -2, -3, -3)],
)
def test_policy_loss(ratio, advantage, gain, slope):
    logprob = torch.tensor([math.log(ratio) - 1], requires_grad=True)
    cfg = TrainerConfig(clip=0.2, clip_high=0.3, kl_coef=0.5)
    losses = policy_loss(logprob, torch.tensor([-1.0]), torch.tensor([advantage]), cfg)
    losses.loss.backward()
    assert losses.loss.item() == pytest.approx(-gain + 0.5 * (1 / ratio - 1 + math.log(ratio)))
    assert logprob.grad.item() == pytest.approx(-slope + 0.5 * (1 - 1 / ratio))
    assert losses.clipped.item() == (slope == 0)


def test_an_extreme_ratio_does_not_overflow():
    losses = policy_loss(
        torch.tensor([0.0, -200]), torch.tensor([-200.0, 0]), -torch.ones(2), TrainerConfig()
    )
    assert losses.loss.isfinite().all()


@given(sizes=st.lists(st.integers(1, 50), max_size=20), ranks=st.integers(1, 6), budget=st.integers(1, 120))
def test_work_is_dealt_once_evenly_and_within_budget(sizes, ranks, budget):
    examples = [
        Example(
            index=i, response=i, trace=Trace([i // 4], None, []), shared_tokens=7, own_tokens=size, rows=1
        )
        for i, size in enumerate(sizes)
    ]

    def tokens(part):
        return sum(example.own_tokens for example in part) + 7 * len(
            {example.trace.prompt[0] for example in part}
        )

    shares, batches = split_by_work(examples, ranks), micro_batches(examples, budget)
    for parts in (shares, batches):
        assert [example for part in parts for example in part] == examples
    assert all(tokens(share) <= tokens(examples) / ranks + max(sizes, default=0) + 14 for share in shares)
    assert all(len(batch) == 1 or 0 < tokens(batch) <= budget for batch in batches)
