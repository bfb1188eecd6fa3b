"""Randomness keyed by what is being drawn, never by when or where."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of `key` and on nothing else."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def shuffled_for_ever(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    """No item comes again before all have come."""
    while True:
        yield from rng.sample(items, len(items))
