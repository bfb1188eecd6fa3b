"""How much room a cache needs if it stores each prompt once for all of its samples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlx.sampling.sequence import SequenceState


class CacheSize(NamedTuple):
    slots: int
    slot_length: int
    # With none, each slot holds its own copy of its prompt.
    prompts: int = 0
    prompt_length: int = 0

    @property
    def rows(self) -> int:
        return self.slots * self.slot_length + self.prompts * self.prompt_length


class Groups(NamedTuple):
    """Sequences that begin with the same `prefix` are a group."""

    number: int
    mean_size: float
    longest_prefix: int
    longest_rest: int

    def smaller(self, whole: CacheSize, at_most: float) -> CacheSize:
        """As many slots as `whole` has, with their prompts apart if that takes `at_most` of its rows."""
        # A prompt stays until its longest response ends. If lengths are geometric, that is the mean times
        # the harmonic number of the group's size. Where they vary more, a group may have to wait.
        overlap = sum(1 / rank for rank in range(1, round(self.mean_size) + 1))
        prompts = min(self.number, whole.slots, math.ceil(whole.slots / self.mean_size * overlap) + 1)
        apart = CacheSize(whole.slots, self.longest_rest, prompts, self.longest_prefix)
        return apart if apart.rows <= at_most * whole.rows else whole


def groups_of(sequences: Sequence[SequenceState]) -> Groups | None:
    """None unless every sequence has a prefix, since attention to no keys is undefined."""
    prefixes = {sequence.prefix for sequence in sequences}
    if not prefixes or () in prefixes:
        return None
    rest = max(sequence.limit - len(sequence.prefix) for sequence in sequences)
    return Groups(len(prefixes), len(sequences) / len(prefixes), max(map(len, prefixes)), rest)
