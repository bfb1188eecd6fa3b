"""Which of a block's candidate tokens a diffusion step commits."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from rlx.sampling.decoding import Decoding


class Candidate(NamedTuple):
    token: int
    # After temperature, before any filter.
    logprob: float
    # The score that `Decoding.target` names.
    confidence: float
    # Of the filtered distribution. It is computed only for the strategy that reads it.
    entropy: float


def even_quota(step: int, decoding: Decoding) -> int:
    share, remainder = divmod(decoding.block_size, decoding.steps_per_block)
    return share + (step < remainder)


def choose(candidates: Sequence[Candidate], step: int, decoding: Decoding) -> list[int]:
    """Indices of the candidates to commit at a block's `step`, counted from 0. Ties go to the left."""
    indices = range(len(candidates))
    if decoding.strategy == "entropy_bounded":
        calmest = sorted(indices, key=lambda index: candidates[index].entropy)
        totals = accumulate(candidates[index].entropy for index in calmest)
        return calmest[: max(1, sum(total < decoding.entropy_bound for total in totals))]
    quota = even_quota(step, decoding)
    if decoding.strategy == "sequential":
        return list(indices[:quota])
    if decoding.strategy == "low_confidence_dynamic":
        quota = max(quota, sum(candidate.confidence > decoding.threshold for candidate in candidates))
    return sorted(indices, key=lambda index: -candidates[index].confidence)[:quota]
