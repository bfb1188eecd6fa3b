"""The built-in advantage: how a completion's reward compares with those of its group."""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache

from rlx.algorithms.interfaces import Group


def group_relative(group: Group, *, baseline: str = "mean", scale: str = "population_std") -> list[float]:
    """(reward - baseline) / spread. Scaling does not centre again, or all baselines would be the same."""
    spread = _spread(tuple(group.trained_rewards if scale == "batch_std" else group.rewards), scale)
    return [each / spread for each in centred(group.rewards, baseline)]


def centred(rewards: Sequence[float], baseline: str) -> list[float]:
    match baseline:
        case "none":
            return list(rewards)
        case _ if is_constant(rewards):
            return [0.0] * len(rewards)
        case "mean":
            mean = statistics.fmean(rewards)
            return [each - mean for each in rewards]
        case "max":
            return [each - max(rewards) for each in rewards]
        case "leave_one_out":
            total = math.fsum(rewards)
            return [each - (total - each) / (len(rewards) - 1) for each in rewards]
    raise ValueError(f"There is no baseline {baseline}.")


def is_constant(rewards: Sequence[float]) -> bool:
    """Sums of the same parts in another order differ by rounding, which is no signal."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


# Every group asks for the same batch_std.
@lru_cache(maxsize=1)
def _spread(rewards: tuple[float, ...], scale: str) -> float:
    match scale:
        case "none":
            return 1.0
        # Dividing by a spread that is only rounding error would turn it into a full-sized signal.
        case _ if is_constant(rewards):
            return math.inf
        case "sample_std" | "batch_std":
            return statistics.stdev(rewards) + 1e-4
        case "population_std":
            return max(statistics.pstdev(rewards), 1e-6)
    raise ValueError(f"There is no scale {scale}.")
