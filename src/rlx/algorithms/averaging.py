"""Each token's weight in an epoch's loss. Counts are over the whole epoch, so no batching changes them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rlx.algorithms.episodes import completion_numbers
from rlx.algorithms.interfaces import Group
from rlx.models.family import Family
from rlx.training.examples import Example


def token_weights(
    examples: Sequence[Example], groups: Sequence[Group], average_over: str, family: Family, max_tokens: int
) -> list[float]:
    """For each example, the weight of each of its tokens. Responses are numbered group after group.

    An episode counts as one sequence, however many turns it has.
    """
    group_of = group_numbers(groups).tolist()
    sequence_of = completion_numbers([member for group in groups for member in group.members]).tolist()
    by_sequence: Counter[int] = Counter()
    by_group: Counter[int] = Counter()
    for example in examples:
        by_sequence[sequence_of[example.response]] += example.scored_tokens
        by_group[group_of[example.response]] += example.scored_tokens
    tokens, rows = by_sequence.total(), sum(len(example.views) for example in examples)
    longest = max((len(example.tokens) for example in examples), default=0)

    def denominator(example: Example) -> int:
        group = group_of[example.response]
        return {
            "tokens": tokens,
            "max_tokens": len(by_sequence) * max_tokens,
            "sequences": len(by_sequence) * by_sequence[sequence_of[example.response]],
            "group_tokens": len(by_group) * by_group[group],
            "groups": len(groups),
            "nodes": len(groups) * len(groups[group].rewards),
            # A row is a view. On a canvas, so is an example.
            "rows": rows * (example.scored_tokens if family.has_canvas else longest),
        }[average_over]

    return [1 / denominator(example) for example in examples]


def group_numbers(groups: Sequence[Group]) -> np.ndarray:
    """For each response, the number of its group."""
    return np.arange(len(groups)).repeat([len(group.members) for group in groups])
