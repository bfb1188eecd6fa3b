"""Rewards, returns and advantages for the tokens of one response, from the order of its decoding steps."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from rlx.algorithms.advantages import group_relative
from rlx.algorithms.interfaces import Group
from rlx.errors import RlxError
from rlx.trajectory import Trajectory


def stepwise_targets(
    steps: np.ndarray, rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's return and advantage: its own reward and value, and then the means of later steps."""
    _, order, sizes = np.unique(steps, return_inverse=True, return_counts=True)
    step_rewards, step_values = (np.bincount(order, each) / sizes for each in (rewards, values))
    next_values = np.append(step_values[1:], 0)
    next_returns = _sums_after(step_rewards, gamma)
    next_advantages = _sums_after(step_rewards - step_values + gamma * next_values, gamma * lam)
    returns = rewards + gamma * next_returns[order]
    return returns, rewards - values + gamma * (next_values + lam * next_advantages)[order]


def _sums_after(terms: np.ndarray, discount: float) -> np.ndarray:
    """For each step, the discounted sum of the terms from the next step on."""
    sums = accumulate(terms[:0:-1].tolist(), lambda later, term: term + discount * later, initial=0.0)
    return np.array(list(sums))[::-1]


def outcome_rewards(steps: np.ndarray, reward: float) -> np.ndarray:
    return np.where(steps == steps.max(), reward, 0.0)


def process_rewards(
    places: np.ndarray, steps: np.ndarray, scores: Sequence[float], chunk_tokens: int, block_size: int
) -> np.ndarray:
    """A chunk's score goes to the tokens that complete it. `places` are their indices in the response."""
    rewards = outcome_rewards(steps, scores[-1])
    for number, score in enumerate(scores[:-1], start=1):
        end = number * chunk_tokens
        closing = (end - min(block_size, chunk_tokens) <= places) & (places < end)
        if closing.any():
            rewards[closing] += outcome_rewards(steps[closing], score)
        else:
            # They are all pads that are not scored.
            rewards += outcome_rewards(steps, score)
    return rewards


def standard_scores(group: Sequence[Trajectory], chunk_tokens: int) -> list[list[float]]:
    """Each chunk's score as a z-score among the group's responses that reach it. A lone one stays raw."""
    for each in group:
        chunks = math.ceil(len(each.completion.tokens) / chunk_tokens)
        if len(each.chunk_scores) != chunks:
            raise RlxError(
                f"A response to task {each.task_id} has {chunks} chunks of {chunk_tokens} tokens, and "
                f"{len(each.chunk_scores)} scores from the judge. Judge the epoch again with these settings."
            )
    scores = [list(each.chunk_scores) for each in group]
    for chunk in range(max(map(len, scores))):
        reaching = [own for own in scores if chunk < len(own)]
        if len(reaching) > 1:
            column = group_relative(Group(rewards=[own[chunk] for own in reaching]))
            for own, score in zip(reaching, column, strict=True):
                own[chunk] = score
    return scores
