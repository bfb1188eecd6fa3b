"""Dealing responses to optimiser steps, ranks and micro-batches.

Every split keeps the order, so a group stays together and shares its prompt, as the turns of an episode do.
"""

from collections.abc import Sequence
from itertools import chain

from rlx.training.examples import Example
from rlx.tree import grouped, split_evenly


def split_steps(examples: Sequence[Example], steps: int) -> list[list[Example]]:
    """For at most `steps` optimiser steps, with as many whole responses in each."""
    responses = list(grouped(examples, lambda example: example.response).values())
    return [list(chain(*share)) for share in split_evenly(responses, min(steps, len(responses)))]


def split_by_work(examples: Sequence[Example], ranks: int) -> list[list[Example]]:
    """Shares that differ from the mean by at most one example's work. Some may be empty."""
    costs = [_cost(example, examples[place - 1] if place else None) for place, example in enumerate(examples)]
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    total, before = sum(costs), 0
    for example, cost in zip(examples, costs, strict=True):
        shares[(2 * before + cost) * ranks // (2 * total)].append(example)
        before += cost
    return shares


def micro_batches(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    batches: list[list[Example]] = []
    used = 0
    for example in examples:
        if not batches or used + _cost(example, batches[-1][-1]) > budget:
            batches.append([])
            used = 0
        used += _cost(example, batches[-1][-1] if batches[-1] else None)
        batches[-1].append(example)
    return batches


def padded_batches(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """On the plain path no prompt is shared, and every row costs as much as the longest."""
    batches: list[list[Example]] = []
    longest = 0
    for example in examples:
        length = example.shared_tokens + example.own_tokens
        if not batches or max(longest, length) * (len(batches[-1]) + 1) > budget:
            batches.append([])
            longest = 0
        longest = max(longest, length)
        batches[-1].append(example)
    return batches


def _cost(example: Example, previous: Example | None) -> int:
    already_there = previous.shared_tokens if previous and _continues(example, previous) else 0
    return example.own_tokens + example.shared_tokens - already_there


def _continues(example: Example, previous: Example) -> bool:
    """Whether its prompt begins with the same blocks: it is of the same group, or the episode's next turn."""
    masks_it = example.masks_prompt or previous.masks_prompt
    aligned = (example.shared_tokens - previous.shared_tokens) % example.block_size == 0
    return aligned and example.prompt[: len(previous.prompt)] == previous.prompt and not masks_it
