"""A response's views, packed into the pieces that go through the model whole."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from rlx.models.checkpoint import Checkpoint
from rlx.models.family import Family
from rlx.models.layout import Layout
from rlx.models.views import View
from rlx.sampling.decoding import Decoding

# A prompt, its response's tokens, and the views of them.
Viewed = tuple[Sequence[int], Sequence[int], Sequence[View]]
# A number for each scored token, by the index of its example.
Scores = dict[int, np.ndarray]
# By the index of an example: one number for all its scored tokens, or one for each.
ByExample = Sequence[float] | Mapping[int, float | np.ndarray]


@dataclass(frozen=True, kw_only=True, eq=False)
class Example:
    """Views of one response that share a forward pass."""

    # Its place among the examples that it was measured with, and its response's among theirs.
    index: int
    response: int
    prompt: Sequence[int]
    tokens: Sequence[int]
    # By their numbers among the response's views. Each scores something, and has its tail spelt out.
    views: Mapping[int, View]
    # What dealing and weighing need to know of the views, which only the rank that runs them draws.
    scored_tokens: int
    masks_prompt: bool = False
    # Tokens in a training pass: those that its group shares, and its own.
    shared_tokens: int = 0
    own_tokens: int = 0
    block_size: int = 1

    @cached_property
    def positions(self) -> np.ndarray:
        """Of its scored tokens, ascending. Every array with an entry for each has this order."""
        return np.concatenate([view.scored for view in self.views.values()])[self._order]

    @property
    def view_numbers(self) -> np.ndarray:
        return np.repeat(list(self.views), [len(view.scored) for view in self.views.values()])[self._order]

    @property
    def view_weights(self) -> np.ndarray:
        weights = [np.full(len(view.scored), view.weight, dtype=float) for view in self.views.values()]
        return np.concatenate(weights)[self._order]

    @cached_property
    def _order(self) -> np.ndarray:
        return np.concatenate([view.scored for view in self.views.values()]).argsort(kind="stable")

    def layout(self, checkpoint: Checkpoint, decoding: Decoding) -> Layout:
        views = list(self.views.values())
        (layout,) = checkpoint.layouts(self.prompt, [*self.tokens, *(views[0].tail or ())], views, decoding)
        return replace(layout, read=layout.read[self._order], targets=layout.targets[self._order])


class KeptViews:
    """A response's views. If they are lazy, they are drawn at their first use."""

    def __init__(self, views: Iterable[View]) -> None:
        self._views = views

    @cached_property
    def drawn(self) -> list[View]:
        return list(iter(self._views))


class SomeViews(Mapping[int, View]):
    """Those with the given numbers. Counting them draws none."""

    __slots__ = ("_among", "_numbers")

    def __init__(self, among: KeptViews, numbers: Sequence[int]) -> None:
        self._among, self._numbers = among, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __getitem__(self, number: int) -> View:
        if number not in self._numbers:
            raise KeyError(number)
        return self._among.drawn[number]


def examples_of(responses: Iterable[Viewed], family: Family) -> list[Example]:
    """In order. A response with nothing to score has none."""
    parts = (
        (number, prompt, tokens, shared)
        for number, (prompt, tokens, views) in enumerate(responses)
        for shared in _share_passes(views, family.has_canvas)
    )
    return [
        Example(
            index=index,
            response=number,
            prompt=prompt,
            tokens=tokens,
            views=views,
            scored_tokens=sum(len(view.scored) for view in views.values()),
            masks_prompt=any(len(view.hidden_prompt) for view in views.values()),
        )
        for index, (number, prompt, tokens, views) in enumerate(parts)
    ]


def _share_passes(views: Sequence[View], has_canvas: bool) -> Iterator[dict[int, View]]:
    """The steps of one decoding order share the clean text of earlier blocks. Other views go alone."""
    shared: dict[int, View] = {}
    for number, view in enumerate(views):
        if len(view.scored):
            if shared and (has_canvas or not _follows(view, shared[max(shared)])):
                yield shared
                shared = {}
            shared[number] = view
    if shared:
        yield shared


def _follows(view: View, earlier: View) -> bool:
    same_text = view.tail == earlier.tail and list(view.hidden_prompt) == list(earlier.hidden_prompt)
    reveals_more = len(view.hidden) < len(earlier.hidden) and np.isin(view.hidden, earlier.hidden).all()
    return bool(same_text and reveals_more)


def per_token(values: ByExample, examples: Sequence[Example], like: Tensor) -> Tensor:
    """`values` for the examples' scored tokens, end to end, with the dtype and device of `like`."""
    parts = [np.full(example.scored_tokens, values[example.index]) for example in examples]
    return like.new_tensor(np.concatenate(parts))


def by_example(values: np.ndarray, examples: Sequence[Example]) -> Scores:
    """The reverse of `per_token`."""
    parts = np.split(values, np.cumsum([example.scored_tokens for example in examples])[:-1])
    return {example.index: part for example, part in zip(examples, parts, strict=False)}
