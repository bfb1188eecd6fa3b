"""An episode is compared as one completion, and trained on as a response for each turn."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from rlx.algorithms.interfaces import Advantage
from rlx.trajectory import Completion, Trajectory, lazy_list
from rlx.tree import episode_grade, grouped


def as_one(turns: Sequence[Trajectory]) -> Trajectory:
    """The first turn, with the episode's return, and all its replies end to end."""
    replies = [each.completion for each in turns]

    def step_map() -> list[int]:
        found: list[int] = []
        for reply in replies:
            steps = max(found, default=0)
            found += [steps + step for step in reply.step_map]
        return found

    length = sum(len(reply.tokens) for reply in replies)
    joined = Completion(
        tokens=lazy_list(lambda: [token for reply in replies for token in reply.tokens], length),
        logprobs=lazy_list(lambda: [logprob for reply in replies for logprob in reply.logprobs]),
        step_map=lazy_list(step_map),
        stop_reason=replies[-1].stop_reason,
    )
    text = "\n\n".join(each.text for each in turns)
    return replace(turns[0], completion=joined, text=text, grade=episode_grade(turns))


def completion_numbers(responses: Sequence[Trajectory]) -> np.ndarray:
    """For each response, the number of the completion that it is, or is a turn of."""
    return np.cumsum([not (each.ending and each.turn) for each in responses], dtype=np.int64) - 1


def by_turn(advantages: Sequence[Advantage], responses: Sequence[Trajectory]) -> list[Advantage]:
    """From an advantage for each completion to one for each response."""
    numbers = completion_numbers(responses).tolist()
    completions = grouped(range(len(responses)), numbers.__getitem__).values()
    found: list[Advantage] = []
    for advantage, turns in zip(advantages, completions, strict=True):
        ends = pairwise(accumulate((len(responses[turn].completion.tokens) for turn in turns), initial=0))
        found += [advantage[start:end] if isinstance(advantage, list) else advantage for start, end in ends]
    return found
