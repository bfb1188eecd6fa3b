"""Counts the work that this process is doing, for `rlx status`. No result depends on it."""

import time
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Count:
    total: int | None = None
    # By an earlier attempt, so it is no part of the rate.
    skipped: int = 0
    done: int = 0
    started: float = field(default_factory=time.time)


# By what is counted, such as "sequences".
counts: dict[str, Count] = {}


def expect(what: str, total: int | None) -> None:
    counts[what] = Count(total)


def add(what: str, number: int) -> None:
    """Work that nobody expects, such as a warm start's probe, is not counted."""
    if what in counts:
        counts[what].done += number


def counted(what: str, items: Iterable[T], skip: int = 0) -> Iterator[T]:
    """The items after the first `skip`. Each counts as done when the next is asked for."""
    counts[what] = count = Count(len(items) if isinstance(items, Sized) else None, skip)
    for item in islice(items, skip, None):
        yield item
        count.done += 1
    counts.pop(what, None)
