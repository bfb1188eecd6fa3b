"""Between what is known of each response, and an entry for each scored token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.averaging import group_numbers
from rlx.algorithms.interfaces import Advantage, Group
from rlx.training.examples import Example, Scores
from rlx.trajectory import Trajectory


def by_scored_token(advantages: Sequence[Advantage], examples: Sequence[Example]) -> Scores:
    """A position past the end of a response takes the advantage of its last token."""
    arrays = {number: np.atleast_1d(advantages[number]) for number in {each.response for each in examples}}
    return {each.index: arrays[each.response].take(each.positions, mode="clip") for each in examples}


def by_position(
    scores: Scores, examples: Sequence[Example], responses: Sequence[Trajectory]
) -> list[Advantage]:
    """The reverse, for views that score no token twice. A token that none scores gets 0."""
    found = [np.zeros(len(each.completion.tokens)) for each in responses]
    for example in examples:
        inside = example.positions < len(example.tokens)
        found[example.response][example.positions[inside]] = scores[example.index][inside]
    return [each.tolist() for each in found]


def token_indices(
    examples: Sequence[Example], groups: Sequence[Group], canvas: int, like: Tensor
) -> dict[str, Tensor]:
    """Where each token comes from, by the names that `LossBatch` takes. `canvas` is its length, or 0."""
    sizes = [example.scored_tokens for example in examples]
    responses = np.array([example.response for example in examples])
    indices = {
        "group": np.unique(group_numbers(groups)[responses], return_inverse=True)[1].repeat(sizes),
        "response": np.unique(responses, return_inverse=True)[1].repeat(sizes),
        "view": np.concatenate([example.view_numbers for example in examples]),
        "position": np.concatenate([example.positions for example in examples]),
        "length": np.repeat([max(canvas, len(example.tokens)) for example in examples], sizes),
    }
    rows = torch.from_numpy(np.stack(list(indices.values()))).to(like.device)
    weights = like.new_tensor(np.concatenate([example.view_weights for example in examples]))
    return dict(zip(indices, rows, strict=True)) | {"view_weight": weights}
