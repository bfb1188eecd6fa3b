"""Dealing responses to optimiser steps, ranks and micro-batches.

Every split keeps the order, so a group stays together and shares its prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from rlx.models.traces import Trace

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Example:
    """What must go through the model in one pass: a response or, under full attention, one row of it."""

    # Its place among the examples that it was measured with, and its response's among theirs.
    index: int
    response: int
    trace: Trace
    # Tokens in a training pass: those that its group shares, and its own.
    shared_tokens: int
    own_tokens: int
    rows: int


def split_evenly(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[part * len(items) // parts : (part + 1) * len(items) // parts] for part in range(parts)]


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


def _cost(example: Example, previous: Example | None) -> int:
    follows_its_group = previous is not None and previous.trace.prompt == example.trace.prompt
    return example.own_tokens + (0 if follows_its_group else example.shared_tokens)
