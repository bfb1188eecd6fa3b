"""Pairs of a better and a worse joint action: making them from rewards, and drawing them again later."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from rlx.algorithms.advantages import is_constant
from rlx.seeds import derive_seed, shuffled_for_ever
from rlx.training.preference_config import PreferenceConfig
from rlx.trajectory import Completion, Trajectory
from rlx.tree import actions_of


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One agent's part in a pair. Ids are in that agent's vocabulary."""

    prompt_ids: list[int]
    winner: Completion
    loser: Completion
    prompt: str
    winner_text: str
    loser_text: str


@dataclass(frozen=True)
class Pair:
    # One for each agent, in their order.
    choices: tuple[Choice, ...]

    @classmethod
    def written(
        cls,
        prompt: str,
        chosen: str,
        rejected: str,
        *,
        prompt_ids: list[int],
        chosen_ids: list[int],
        rejected_ids: list[int],
    ) -> "Pair":
        """A lone agent's pair of responses that were not sampled. Their ids end in the stop token."""
        choice = Choice(
            prompt_ids=prompt_ids,
            winner=Completion(tokens=chosen_ids, stop_reason="stop"),
            loser=Completion(tokens=rejected_ids, stop_reason="stop"),
            prompt=prompt,
            winner_text=chosen,
            loser_text=rejected,
        )
        return cls((choice,))


class _Action(NamedTuple):
    reward: float
    parts: list[Trajectory]


def collect(
    candidates: Sequence[Trajectory], compared: Sequence[Trajectory] | None, cfg: PreferenceConfig, seed: int
) -> list[Pair]:
    """Pairs from graded, aligned joint actions of one turn.

    A task's candidates meet each other, or else each meets the comparator's action of its own number. Those
    completions must be in the policy's ids; their prompts are not used.
    """
    pairs = []
    others = _graded(compared or [])
    for task, own in _graded(candidates).items():
        if compared is None:
            meetings = list(combinations(own.values(), 2))
        else:
            meetings = [(own[joint], others[task][joint]) for joint in own if joint in others[task]]
        meetings = [(one, other) for one, other in meetings if not is_constant([one.reward, other.reward])]
        # This also breaks ties. With rewards of 0 and 1, the first winner would otherwise be in every pair.
        random.Random(derive_seed(seed, "pairs", task)).shuffle(meetings)
        if cfg.selection in ("reward_gap", "comparator_reward"):
            meetings.sort(key=lambda meeting: -abs(meeting[0].reward - meeting[1].reward))
        if cfg.selection == "comparator_reward":
            meetings.sort(key=lambda meeting: -meeting[1].reward)
        pairs += [_pair(*meeting) for meeting in meetings[: cfg.pairs_per_task]]
    return pairs


def replay(collections: Sequence[list[Pair]], cfg: PreferenceConfig, seed: int) -> list[Pair]:
    """The pairs to train on, from collections that are given oldest first."""
    newest_first = collections[::-1][: cfg.replayed(len(collections))]
    if cfg.replay == "current":
        return [pair for pairs in newest_first for pair in pairs]
    decay = cfg.replay_lambda if cfg.replay == "lambda_decay" else 1.0
    usable = {age: pairs for age, pairs in enumerate(newest_first) if pairs and decay**age > 0}
    if not usable:
        return []
    rng = random.Random(derive_seed(seed, "replay"))
    streams = [shuffled_for_ever(pairs, rng) for pairs in usable.values()]
    size = cfg.replay_size or len(usable[min(usable)])
    return [next(stream) for stream in rng.choices(streams, [decay**age for age in usable], k=size)]


def _graded(trajectories: Sequence[Trajectory]) -> dict[int, dict[int, _Action]]:
    """By task and number, the joint actions whose reward is known."""
    tasks: dict[int, dict[int, _Action]] = defaultdict(dict)
    for parts in sorted(actions_of(trajectories), key=lambda parts: (parts[0].task, parts[0].joint)):
        first, grade = parts[0], parts[0].grade
        if grade is None or first.turn:
            raise ValueError("Pairs are made of graded first turns.")
        if grade.verdict != "grader_error":
            tasks[first.task][first.joint] = _Action(grade.reward, parts)
    return tasks


def _pair(own: _Action, other: _Action) -> Pair:
    winner, loser = (own, other) if own.reward > other.reward else (other, own)
    return Pair(
        tuple(
            Choice(
                prompt_ids=asked.prompt_ids,
                winner=won.completion,
                loser=lost.completion,
                prompt=asked.prompt,
                winner_text=won.text,
                loser_text=lost.text,
            )
            for asked, won, lost in zip(own.parts, winner.parts, loser.parts, strict=True)
        )
    )
