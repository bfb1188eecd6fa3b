from collections import Counter

import pytest

from rlx import RlxError
from rlx.algorithms.pairs import collect, replay
from rlx.training.preference_config import PreferenceConfig
from rlx.trajectory import Completion, Grade, Trajectory


def actions(rewards, side="p", task=0, agents=1):
    """Action 2 of the policy reads "p2". A reward of None is a grader's failure."""
    return [
        Trajectory(
            task=task,
            task_id=str(task),
            sample=sample,
            agent=agent,
            prompt_ids=[task, agent, ord(side)],
            prompt=f"{side} asks {agent}",
            completion=Completion(tokens=[ord(side), sample, agent]),
            text=f"{side}{sample}",
            grade=Grade(
                reward=reward or 0, correct=False, verdict="grader_error" if reward is None else "wrong"
            ),
        )
        for sample, reward in enumerate(rewards)
        for agent in range(agents)
    ]


def made(candidates, rivals=None, seed=0, **fields):
    pairs = collect(candidates, rivals, PreferenceConfig(**fields), seed)
    return [f"{pair.choices[0].winner_text}>{pair.choices[0].loser_text}" for pair in pairs]


ALL = {"selection": "all", "pairs_per_task": None}


def test_candidates_meet_each_other_within_a_task():
    candidates = actions([0, 1, 1, 3.5])
    assert sorted(made(candidates, **ALL)) == ["p1>p0", "p2>p0", "p3>p0", "p3>p1", "p3>p2"]
    best, *next_best = made(candidates, pairs_per_task=3)
    assert (best, sorted(next_best)) == ("p3>p0", ["p3>p1", "p3>p2"])
    assert made(candidates + actions([9, 8], "q", task=1), pairs_per_task=1) == ["p3>p0", "q0>q1"]


def test_ties_rounding_and_a_graders_failure_make_no_pair():
    assert made(actions([0.3, 0.1 + 0.2, None, 0.3]), **ALL) == []
    assert made(actions([1, None, 1]), actions([None, 1, 1], "r"), **ALL) == []
    assert made(actions([1]), actions([None], "r"), **ALL) == []


@pytest.mark.parametrize(
    ("selection", "rewards"), [("random", [0, 1, 1, 3.5]), ("reward_gap", [0] * 5 + [1])]
)
def test_random_choices_and_equal_gaps_favour_no_pair(selection, rewards):
    fields = {"selection": selection, "pairs_per_task": 1}
    counts = Counter(made(actions(rewards), seed=seed, **fields)[0] for seed in range(500))
    assert len(counts) == 5 and all(70 < count < 130 for count in counts.values())


def test_a_candidate_meets_only_the_rival_of_its_number():
    sides = actions([5, 0, 2, 1, 4]), actions([1, 3, 2, 0.5, 3], "r")
    assert sorted(made(*sides, **ALL)) == ["p0>r0", "p3>r3", "p4>r4", "r1>p1"]
    assert made(*sides, pairs_per_task=3) == ["p0>r0", "r1>p1", "p4>r4"]
    assert made(*sides, selection="comparator_reward", pairs_per_task=3) == ["r1>p1", "p4>r4", "p0>r0"]


def test_each_agent_keeps_its_own_prompt_and_completions_in_any_order():
    own, rivals = actions([0, 1], agents=2), actions([1, 1], "r", agents=2)
    [pair] = collect(own[::-1], rivals[::-1], PreferenceConfig(), 0)
    for agent, choice in enumerate(pair.choices):
        assert (choice.prompt, choice.prompt_ids) == (f"p asks {agent}", [0, agent, ord("p")])
        assert (choice.winner.tokens, choice.loser.tokens) == ([ord("r"), 0, agent], [ord("p"), 0, agent])
    assert len(pair.choices) == 2


# Oldest first. A pair's letter names its collection.
COLLECTIONS = [["a1", "a2", "a3", "a4", "a5"], [], ["c1"], ["d1", "d2", "d3"]]


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ({"replay": "nearest_k", "replay_k": 3}, {"c": 1 / 2, "d": 1 / 2}),
        ({"replay": "all_history"}, {"a": 1 / 3, "c": 1 / 3, "d": 1 / 3}),
        # The empty collection counts in the ages: 1/8, 1/2 and 1.
        ({"replay": "lambda_decay", "replay_lambda": 0.5}, {"a": 1 / 13, "c": 4 / 13, "d": 8 / 13}),
        ({"replay": "lambda_decay", "replay_lambda": 0.0}, {"d": 1}),
    ],
)
def test_replay_weighs_collections_and_repeats_a_pair_only_after_the_others(fields, shares):
    drawn = replay(COLLECTIONS, PreferenceConfig(replay_size=6000, **fields), 0)
    counts = Counter(pair[0] for pair in drawn)
    assert {name: count / 6000 for name, count in counts.items()} == pytest.approx(shares, abs=0.02)
    newest = [pair for pair in drawn if pair[0] == "d"]
    assert all(sorted(newest[at : at + 3]) == COLLECTIONS[-1] for at in range(0, len(newest) - 2, 3))


def test_replay_draws_as_many_as_the_newest_collection_with_any():
    assert replay(COLLECTIONS, PreferenceConfig(), 0) == COLLECTIONS[-1]
    assert replay([*COLLECTIONS, []], PreferenceConfig(), 0) == []
    assert len(replay([*COLLECTIONS, []], PreferenceConfig(replay="all_history"), 0)) == 3
    assert replay([*COLLECTIONS, [], []], PreferenceConfig(replay="nearest_k"), 0) == []


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"selection": "all"}, "pairs_per_task"),
        ({"pairs_per_task": None}, "pairs_per_task"),
        ({"selection": "comparator_reward"}, "selection"),
        ({"candidates": 1}, "candidates"),
        ({"comparator": "model"}, "comparator_paths"),
        ({"comparator": "current", "history": 2}, "history"),
        ({"comparator": "history"}, "every"),
        ({"replay_size": 4}, "replay_size"),
        ({"replay_lambda": 1.5}, "replay_lambda"),
        ({"beta": float("nan")}, "beta"),
        ({"source": "dataset", "comparator": "current"}, "comparator"),
    ],
)
def test_settings_that_make_no_sense_are_refused(fields, key):
    with pytest.raises(RlxError, match=rf"preferences\.{key}\b"):
        PreferenceConfig(**fields).check("preferences")


def test_a_long_run_on_one_collection_gets_a_note():
    assert "80 epochs learn from one collection of pairs, from 8 tasks" in PreferenceConfig().reuse_note(
        80, 8
    )
    assert PreferenceConfig().reuse_note(2, 8) is PreferenceConfig(every=5).reuse_note(80, 8) is None
