"""Which tasks an epoch takes from each of several weighted datasets."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from rlx.seeds import derive_seed

# Multiples of the golden ratio's fractional part fill the unit interval evenly, however few are taken.
_GOLDEN = Fraction((math.sqrt(5) - 1) / 2)


def shares(weights: Sequence[float], wanted: int, epoch: int) -> list[int]:
    """Whole numbers that add up to `wanted`. Each is its exact share rounded up or down, so that over the
    epochs even a set whose share is less than one task gets what it is due."""
    ends = list(accumulate(map(Fraction, weights), initial=Fraction(0)))
    offset = epoch * _GOLDEN % 1
    cuts = [math.floor(wanted * end / ends[-1] + offset) for end in ends]
    return [stop - start for start, stop in pairwise(cuts)]


def draw_mixture(
    usable: NDArray[np.int64],
    counts: Sequence[int],
    weights: Sequence[float],
    wanted: int,
    seed: int,
    epoch: int,
) -> list[NDArray[np.int64]]:
    """For each set, some of the `usable` positions in a table that holds `counts` tasks of each in turn.

    Each set goes through a shuffle of its tasks at its own pace, then through another. No epoch has a task
    twice, so a set that is smaller than its share gives all that it has.
    """
    so_far = [shares(weights, wanted, each) for each in range(1, epoch + 1)]
    drawn = []
    for index, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
        own = usable[(start <= usable) & (usable < stop)]
        shuffle = first = last = 0
        for taken in (min(share[index], len(own)) for share in so_far):
            if last + taken > len(own):
                shuffle, last = shuffle + 1, 0
            first, last = last, last + taken
        # RandomState, because numpy promises never to change its stream.
        order = np.random.RandomState(derive_seed(seed, "tasks", index, shuffle) % 2**32)
        drawn.append(order.permutation(own)[first:last])
    return drawn
