"""Scores a text at the steps that wrote it, for methods that have no masking of their own."""

from collections.abc import Iterable
from dataclasses import replace

from rlx.models.views import trace_views
from rlx.sampling.decoding import Decoding
from rlx.training.examples import Example, Viewed
from rlx.training.scorer import Scorer
from rlx.trajectory import Completion

Prompted = tuple[list[int], Completion]


def replayed(
    model: Scorer, responses: Iterable[Prompted], decoding: Decoding, shrink: int = 1
) -> list[Example]:
    """Collective. Examples that score every token of every completion once."""

    def viewed(prompt: list[int], completion: Completion) -> Viewed:
        views = trace_views(model.checkpoint.family, len(prompt), completion, decoding, shrink)
        return prompt, completion.tokens, [replace(view, tail=completion.tail_tokens) for view in views]

    return model.measure((viewed(*each) for each in responses), decoding)
