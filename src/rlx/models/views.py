"""Views: which tokens of a response a training pass hides, and which of them it scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from rlx.errors import RlxError
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion

if TYPE_CHECKING:
    import numpy as np

Positions: TypeAlias = "Sequence[int] | np.ndarray"


@dataclass(frozen=True)
class View:
    """One masked copy of a response. Positions count from the response's first token.

    They may reach past the stop token, up to `decoding.max_new_tokens`, where the text is end-of-text.
    A block-diffusion model sees the blocks before a scored token's own without masks, as its sampler does.
    """

    # Shown to the model as masks.
    hidden: Positions
    # Those of `hidden` whose log-probabilities go to the loss.
    scored: Positions
    # Reaches the loss as `batch.view_weight`. One number, or one for each of `scored`.
    weight: "float | Sequence[float] | np.ndarray" = 1.0
    # Positions in the prompt that are shown as masks.
    hidden_prompt: Positions = ()
    # What follows the response's tokens, with masks after it. None is end-of-text up to `max_new_tokens`.
    tail: Sequence[int] | None = None


def trace_views(
    family: Family, prompt_length: int, completion: Completion, decoding: Decoding, shrink: int = 1
) -> list[View]:
    """What the sampler saw at each step, or at the first of every `shrink` steps.

    Together they score each of `completion.tokens` once.
    """
    import numpy as np

    length = len(completion.tokens)
    if not family.is_diffusion:
        return [View(range(length), range(length))] if length else []
    steps = [*completion.step_map, *completion.tail_step_map]
    if len(completion.step_map) != length or len(completion.tail_step_map) != len(completion.tail_tokens):
        raise RlxError("A diffusion model's completion needs one step_map entry for each token.")
    rounds = family.rounds(np.array(steps), prompt_length, decoding) // shrink
    # Each view hides a slice of this, or a long canvas would take memory in the square of its length.
    order = rounds.argsort(kind="stable")
    views = []
    for first, count in zip(
        *np.unique(rounds[order], return_index=True, return_counts=True)[1:], strict=True
    ):
        committed = order[first : first + count]
        if scored := committed[committed < length].tolist():
            views.append(View(order[first:], scored, tail=completion.tail_tokens))
    return views
