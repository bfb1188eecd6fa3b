"""The difference between two methods' accuracies, with an interval that counts both seeds and tasks.

Seeds and tasks are crossed random effects. Every seed of both methods answers the same tasks, so a task's
difficulty cancels. The variance that is left is estimated from the mean squares of a two-way analysis of
variance, and its degrees of freedom by Satterthwaite's formula.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.95
# Each seed's accuracy on each task: [seeds, tasks].
Table = NDArray[np.float64]


@dataclass(frozen=True)
class Difference:
    mean: float
    # None with fewer than two tasks.
    interval: tuple[float, float] | None
    tasks: int
    # False if a side has one seed, whose variation is then unknown.
    counts_seeds: bool


def paired_difference(ours: Table, theirs: Table) -> Difference:
    from scipy.special import stdtrit

    by_task = ours.mean(axis=0) - theirs.mean(axis=0)
    mean, tasks = float(by_task.mean()), len(by_task)
    sides = [side for side in (ours, theirs) if len(side) > 1]
    if tasks < 2:
        return Difference(mean, None, tasks, len(sides) == 2)
    variance = by_task.var(ddof=1) / tasks
    uncertainty = variance**2 / (tasks - 1)
    for side in sides:
        seeds, by_seed = len(side), side.mean(axis=1, keepdims=True)
        between = by_seed.var(ddof=1) / seeds
        # The part of that which comes from single answers' luck is in the tasks' variance already.
        residuals = side - by_seed - side.mean(axis=0) + side.mean()
        luck = (residuals**2).sum() / ((seeds - 1) * (tasks - 1)) / side.size
        variance += max(0.0, between - luck)
        uncertainty += between**2 / (seeds - 1)
    freedom = max(1.0, variance**2 / uncertainty) if uncertainty else 1.0
    half = float(stdtrit(freedom, (1 + LEVEL) / 2)) * math.sqrt(variance)
    return Difference(mean, (max(-1.0, mean - half), min(1.0, mean + half)), tasks, len(sides) == 2)
