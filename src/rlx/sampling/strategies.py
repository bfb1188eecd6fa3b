"""Unmasking rules: which of a block's candidate tokens a diffusion step commits.

A rule takes a `Block` and returns indices into its lists. A user's own, `decoding.strategy=FILE.py:NAME`, is
written just as these are.
"""

import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from rlx import plugins
from rlx.sampling.decoding import Decoding


@dataclass(kw_only=True, slots=True)
class Block:
    """The block that is being decoded. Its lists have an entry for each position that is still masked."""

    # How many steps this block has had.
    step: int
    # From left to right, counted from the response's first token.
    positions: list[int]
    # The candidate that was drawn for each.
    tokens: list[int]
    # The candidate's probability, or whichever score `decoding.target` names.
    confidence: list[float]
    # In nats, of the distribution that the confidence comes from.
    entropy: list[float]
    # How many tokens this step commits under the schedule of `decoding.steps_per_block`.
    quota: int = 1
    decoding: Decoding = field(default_factory=Decoding)
    # Seeded for this response. A rule that draws from it gives the same run every time.
    rng: random.Random = field(default_factory=lambda: random.Random(0))


Strategy = Callable[[Block], Iterable[int]]


def low_confidence_static(block: Block) -> list[int]:
    scores = block.confidence
    if temperature := block.decoding.alg_temp:
        # The best after Gumbel noise are a sample from the softmax, without replacement.
        scores = [score / temperature - math.log(block.rng.expovariate(1)) for score in scores]
    return most_confident(scores, block.quota)


def low_confidence_dynamic(block: Block) -> list[int]:
    threshold = block.decoding.threshold
    confident = sum([confidence > threshold for confidence in block.confidence])
    return most_confident(block.confidence, max(block.quota, confident))


def sequential(block: Block) -> list[int]:
    return list(range(len(block.positions)))[: block.quota]


def entropy_bounded(block: Block) -> list[int]:
    calmest = sorted(range(len(block.entropy)), key=block.entropy.__getitem__)
    totals = accumulate(block.entropy[index] for index in calmest)
    return calmest[: max(1, sum(total < block.decoding.entropy_bound for total in totals))]


def most_confident(confidence: Sequence[float], count: int) -> list[int]:
    """Ties go to the left."""
    return sorted(range(len(confidence)), key=confidence.__getitem__, reverse=True)[:count]


STRATEGIES: Mapping[str, Strategy] = {
    rule.__name__: rule
    for rule in (low_confidence_static, low_confidence_dynamic, sequential, entropy_bounded)
}


def load_strategy(
    decoding: Decoding, built_ins: Mapping[str, Strategy] = STRATEGIES, key: str = "decoding"
) -> Strategy:
    """The rule that `decoding` names. Every answer of a user's is checked."""
    key, strategy, options = f"{key}.strategy", decoding.strategy, decoding.strategy_options
    if not isinstance(strategy, str):
        name = f"{strategy.__module__}:{getattr(strategy, '__name__', 'strategy')}"
        return partial(_checked, plugins.Plugin(key, name, strategy, options))
    if strategy in built_ins:
        return built_ins[strategy]
    return partial(_checked, plugins.load(key, strategy, built_ins, options, arguments=["block"]))


def try_strategy(decoding: Decoding, key: str = "decoding") -> None:
    """Decode made-up blocks with a user's rule, so that its faults show before anything is queued."""
    if not decoding.has_own_strategy:
        return
    strategy, rng, size = load_strategy(decoding, key=key), random.Random(0), decoding.block_size
    # A model that is unsure of everything, one that is certain, and one in between.
    for number, (lowest, highest) in enumerate([(1e-4, 1e-2), (1.0, 1.0), (0.01, 1.0)], start=1):
        positions, step = list(range(number * size, (number + 1) * size)), 0
        while positions:
            confidence = [rng.uniform(lowest, highest) for _ in positions]
            entropy = [abs(math.log(each)) for each in confidence]
            block = Block(
                step=step,
                positions=list(positions),
                tokens=[rng.randrange(256) for _ in positions],
                confidence=[-each for each in entropy] if decoding.target == "neg_entropy" else confidence,
                entropy=entropy,
                quota=max(1, decoding.quota(step)),
                decoding=decoding,
                rng=rng,
            )
            committed = {positions[index] for index in strategy(block)}
            positions, step = [each for each in positions if each not in committed], step + 1


def _checked(rule: plugins.Plugin, block: Block) -> list[int]:
    count, step = len(block.positions), block.step
    answer = rule(block)
    try:
        # numpy's and torch's numbers, and arrays of them, become Python's.
        values = [_plain(each) for each in _plain(answer)]
        chosen = [operator.index(each) for each in values]
    except Exception as error:
        raise rule.error(f"returned {answer!r:.200}. Return a list of indices, such as [0].") from error
    if any(isinstance(each, bool) for each in values):
        raise rule.error("returned True and False. Return the indices of the positions to commit.")
    if not chosen:
        raise rule.error(
            f"committed nothing at step {step} of a block, with {count} still masked, so decoding would "
            "never end. Return at least one index, such as that of the most confident."
        )
    if wrong := [index for index in chosen if not -count <= index < count]:
        raise rule.error(
            f"returned the index {wrong[0]}, with {count} still masked. Return indices into block.positions, "
            f"from 0 to {count - 1}, and not the positions themselves."
        )
    return chosen


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
