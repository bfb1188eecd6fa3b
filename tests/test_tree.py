"""The rollout tree, and the metrics of graded trajectories, on cases small enough to work out by hand."""

import itertools
import json
import statistics
from collections import Counter

import pytest

from rlx.config.convert import from_values
from rlx.runs.totals import average, evaluation_totals, training_metrics
from rlx.trajectory import Completion, Grade, Trajectory
from rlx.tree import continuing, join, next_nodes


def trajectory(task=0, sample=0, reward=None, steps=(0,), verdict=None, detail=None, **place):
    grade = None
    if reward is not None:
        verdict = verdict or ("passed" if reward == 1 else "wrong")
        grade = Grade(
            reward=reward, correct=reward == 1, verdict=verdict, detail=detail and json.dumps(detail)
        )
    completion = Completion(tokens=[7] * len(steps), step_map=list(steps), stop_reason="stop")
    return Trajectory(
        task=task,
        task_id=str(task),
        sample=sample,
        prompt_ids=[1],
        completion=completion,
        grade=grade,
        **place,
    )


def test_aligned_actions_pair_equal_indices_and_are_numbered_by_node():
    sampled = [
        trajectory(sample=sample, agent=agent, turn=1, parent=parent)
        for parent in (0, 2)
        for agent in (0, 1)
        for sample in range(3)
    ]
    actions = [
        [(part.joint, part.agent, part.sample) for part in action] for action in join(sampled, "aligned")
    ]
    assert actions == [[(joint, 0, joint % 3), (joint, 1, joint % 3)] for joint in (0, 1, 2, 6, 7, 8)]


def test_only_a_node_whose_mean_is_strictly_above_the_threshold_ends():
    rewards = {0: [1, 0], 1: [1, 0.5], 2: [1, None]}
    actions = [
        [trajectory(task, sample, reward or 0, verdict="grader_error" if reward is None else None)]
        for task, group in rewards.items()
        for sample, reward in enumerate(group)
    ]
    assert [(each.task, each.sample) for (each,) in continuing(actions, 0.5)] == [(0, 0), (0, 1)]
    assert len(continuing(actions, None)) == 5


def test_a_history_holds_each_of_the_agents_own_exchanges_once():
    def action(turn, joint, parent, told):
        place = {"turn": turn, "joint": joint, "parent": parent}
        return [
            trajectory(agent=agent, text=f"{name}{joint}", feedback=told and f"{told} {name}", **place)
            for agent, name in enumerate("ab")
        ]

    earlier = [*action(0, 0, None, None), *action(0, 1, None, "no"), *action(1, 2, 1, None)]
    (node,) = next_nodes([*earlier, *action(1, 3, 1, "still no")], turn=2)
    assert (node.parent, node.history(1)) == (3, [("b1", "no b"), ("b3", "still no b")])


def test_scores_from_shards_equal_those_worked_out_from_all_samples():
    cfg = from_values({"eval": {"variants": {"plain": {}}}})
    outcomes = [[1, 0, 0, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 0, 1], [0, 1, 0, 0, 0]]
    items = [
        trajectory(task, sample, reward, steps=(0, 0, 1), variant="plain")
        for task, group in enumerate(outcomes)
        for sample, reward in enumerate(group)
    ]
    sums = Counter()
    for shard in (items[:5], [], items[5:]):
        sums.update(evaluation_totals(shard, cfg)["plain/"])
    found = average(sums)

    means = [statistics.mean(group) for group in outcomes]
    expected = {"accuracy": 7 / 20, "accuracy_stderr": statistics.stdev(means) / 2, "samples": 20, "tasks": 4}
    for k in (1, 2, 4, 5):
        picks = [any(chosen) for group in outcomes for chosen in itertools.combinations(group, k)]
        expected[f"pass_at_{k}"] = statistics.mean(picks)
    expected |= {"length": 3, "tokens_per_step": 1.5}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_joint_action_counts_once_and_each_agent_has_its_own_length():
    cfg = from_values({"trainer": {"team": True}})
    items = [
        trajectory(
            0, sample, reward, range(1 + 2 * agent), agent=agent, detail={"components": {"parses": parses}}
        )
        for sample, (reward, parses) in enumerate([(1, 1), (0, 0.5)])
        for agent in (0, 1)
    ]
    found = training_metrics(items, cfg)
    expected = {"samples": 2, "reward": 0.5, "verdict/passed": 1, "components/parses": 0.75}
    expected |= {"length": 2, "aux/length": 1, "main/length": 3}
    assert {name: found[name] for name in expected} == expected
