"""Returns over trees, sums over crossed actions, baselines and filters, on worked examples."""

import math
import subprocess
import sys
from itertools import product

import pytest

from rlx import Completion, Group, RlxError
from rlx.algorithms.advantages import group_relative
from rlx.algorithms.groups import form_groups, trained
from rlx.training.config import TrainerConfig
from rlx.trajectory import Grade, Trajectory

KEEP_ALL = TrainerConfig(drop_constant_groups=False)


def acted(reward, task=0, **place):
    """A reward of None is a grader's failure."""
    grade = Grade(
        reward=reward or 0, correct=reward == 1, verdict="grader_error" if reward is None else "wrong"
    )
    return Trajectory(
        task=task, task_id=str(task), prompt_ids=[1], completion=Completion(tokens=[2]), grade=grade, **place
    )


def node(rewards, task=0, turn=0, parent=None):
    first = len(rewards) * (parent or 0)
    return [
        acted(reward, task, sample=sample, turn=turn, parent=parent, joint=first + sample)
        for sample, reward in enumerate(rewards)
    ]


def crossed(table):
    """Two agents, whose completions i and j earn table[i][j] together."""
    actions = enumerate(product(range(len(table)), repeat=2))
    return [
        acted(table[i][j], agent=agent, sample=sample, joint=joint)
        for joint, (i, j) in actions
        for agent, sample in enumerate((i, j))
    ]


def group_advantages(groups, baseline, scale):
    everyone = [reward for rewards in groups for reward in rewards]
    groups = [Group(rewards=rewards, trained_rewards=everyone) for rewards in groups]
    return [group_relative(group, baseline=baseline, scale=scale) for group in groups]


def returns(trajectories, agent=0, **fields):
    cfg = TrainerConfig(drop_constant_groups=False, **fields)
    return [group.rewards for group in form_groups(trajectories, cfg, agent)]


@pytest.mark.parametrize(
    ("baseline", "scale", "expected"),
    [
        ("mean", "population_std", [-1.063, -0.290, -0.290, 1.643]),
        ("mean", "sample_std", [-0.921, -0.251, -0.251, 1.423]),
        ("mean", "none", [-1.375, -0.375, -0.375, 2.125]),
        ("none", "none", [0, 1, 1, 3.5]),
        ("leave_one_out", "none", [-11 / 6, -0.5, -0.5, 17 / 6]),
        ("max", "none", [-3.5, -2.5, -2.5, 0]),
        # Scaling does not centre again.
        ("none", "population_std", [0, 0.773, 0.773, 2.707]),
        ("leave_one_out", "population_std", [-1.418, -0.387, -0.387, 2.191]),
        ("max", "population_std", [-2.707, -1.933, -1.933, 0]),
    ],
)
def test_baselines(baseline, scale, expected):
    assert group_advantages([[0, 1, 1, 3.5]], baseline, scale)[0] == pytest.approx(expected, abs=5e-4)


def test_the_batchs_spread_scales_every_group():
    spread = math.sqrt(11 / 3) + 1e-4
    assert group_advantages([[0, 4], [3, 3]], "mean", "batch_std")[1] == [0, 0]
    assert group_advantages([[0, 4], [0, 2]], "mean", "batch_std")[1] == pytest.approx(
        [-1 / spread, 1 / spread]
    )


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out", "max", "none"])
def test_equal_returns_and_rounding_error_give_no_advantage(baseline):
    for scale in ("population_std", "sample_std"):
        assert group_advantages([[3], [0.1 + 0.2, 0.3]], baseline, scale) == [[0], [0, 0]]
    assert group_advantages([[3]], baseline, "none") == [[3 if baseline == "none" else 0]]


def test_which_groups_are_kept():
    trajectories = node([1, 1]) + node([1, 0, 0, 0, 0], 1) + node([1] + [0] * 5, 2) + node([1, None], 3)

    def kept(**settings):
        groups = form_groups(trajectories, TrainerConfig(**settings))
        return [(group.members[0].task, len(group.members)) for group in groups]

    assert kept() == [(1, 5), (2, 6)]
    assert kept(min_group_accuracy=0.2, max_group_accuracy=0.8) == [(1, 5)]
    assert kept(drop_constant_groups=False) == [(0, 2), (1, 5), (2, 6), (3, 1)]
    assert form_groups(node([None, None]), KEEP_ALL) == []
    with pytest.raises(RlxError, match="no finite reward"):
        form_groups(node([1, math.nan]), KEEP_ALL)


def test_returns_are_discounted_up_the_tree():
    # The second child ends early.
    tree = node([1, 2]) + node([0, 4], turn=1, parent=0) + node([3, 1], turn=1, parent=1)
    tree += node([8, 0], turn=2, parent=0) + node([-4, -4], turn=2, parent=1)
    assert returns(tree[::-1], discount=0.5) == [[2, 3], [2, 2], [3, 1], [8, 0], [-4, -4]]
    assert returns(tree, discount=0.0)[:2] == [[1, 2], [0, 4]]


def test_a_failed_grader_is_never_a_zero():
    tree = node([-1, -1, None]) + node([-4, None, -2], turn=1, parent=0)
    tree += node([None] * 3, turn=1, parent=1) + node([0, -1, -2], turn=1, parent=2)
    # Nothing is known of the second response's future, so it has no return.
    assert returns(tree) == [[-4], [-4, -2], [0, -1, -2]]
    assert returns(tree, discount=0.0)[0] == [-1, -1]
    assert returns(crossed([[-1, None], [-3, -4]])) == [[-2, -7]]


def test_a_crossed_completion_gets_the_sum_of_its_joint_actions():
    team = crossed([[1, 2, 0], [4, 8, 0], [0, 0, 16]])
    assert returns(team, agent=0) == [[3, 12, 16]]
    assert returns(team, agent=1) == [[5, 10, 16]]
    child = [acted(6, agent=agent, sample=0, turn=1, parent=1) for agent in (0, 1)]
    assert returns(team + child, agent=0, discount=0.5) == [[6, 12, 16], [6]]
    assert returns(team + child, agent=1, discount=0.5) == [[5, 13, 16], [6]]


def test_only_one_copy_of_each_surviving_completion_is_trained():
    # Nothing that the second agent does matters.
    team = crossed([[1, 1], [0, 0]])
    assert list(map(id, trained(team, TrainerConfig()))) == [id(team[0]), id(team[4])]
    assert [(each.agent, each.sample) for each in trained(team, KEEP_ALL)] == list(product((0, 1), (0, 1)))


def test_a_joint_action_is_not_counted_twice():
    with pytest.raises(ValueError, match="two trajectories"):
        form_groups([acted(1, sample=0, turn=1, parent=parent) for parent in (0, 1)], KEEP_ALL)


def test_filtering_needs_no_torch():
    code = "import sys, rlx.algorithms.groups; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
