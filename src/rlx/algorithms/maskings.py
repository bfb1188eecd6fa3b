"""The built-in maskings: which tokens of a diffusion response each view hides, and which it scores."""

import random
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rlx.algorithms.interfaces import Response
from rlx.models.views import View, trace_views
from rlx.trajectory import Completion


def trace(
    response: Response, rng: np.random.Generator, *, shrink: int = 1, post_num: int | None = None
) -> list[View]:
    """TraceRL: each token is scored as the sampler saw it, with `shrink` decoding steps merged into one."""
    written = Completion(
        tokens=response.tokens + response.tail_tokens, step_map=response.step_map + response.tail_step_map
    )
    views = trace_views(response.family, len(response.prompt_ids), written, response.decoding, shrink)
    if response.full_attention:
        trainable = set(_trainable(response, range(len(written.tokens)), post_num))
        scored = [[position for position in view.scored if position in trainable] for view in views]
    else:
        scored = [_trainable(response, view.scored, post_num) for view in views]
    pairs = zip(views, scored, strict=True)
    return [replace(view, scored=own, tail=response.tail_tokens) for view, own in pairs if own]


def random_masks(
    response: Response,
    rng: np.random.Generator,
    *,
    rates: tuple[float, float] = (0.1, 0.9),
    count: int = 35,
    coupled: bool = False,
    post_num: int | None = None,
) -> list[View]:
    """Each view hides tokens at random and scores them. If `coupled`, its complement follows it."""
    # Python's generator, with which a run draws the same masks in every release.
    draw = random.Random(rng.bit_generator.seed_seq.entropy)  # type: ignore[attr-defined]
    written, tail = np.arange(len(response.tokens) + len(response.tail_tokens)), response.tail_tokens

    def masks(length: int, rate: float) -> list[np.ndarray]:
        mask = np.array([draw.random() < rate for _ in range(length)], dtype=bool)
        return [mask, ~mask] if coupled else [mask]

    if not response.full_attention:
        # One mask. A rate drawn for each token would hide it with the probability of the mean rate.
        hidden = [written[mask] for mask in masks(len(written), sum(rates) / 2)]
        return [View(own, _trainable(response, own.tolist(), post_num), tail=tail) for own in hidden]
    trainable = np.array(_trainable(response, written.tolist(), post_num), dtype=int)
    drawn = [trainable[mask] for _ in range(count) for mask in masks(len(trainable), draw.uniform(*rates))]
    # Whatever is never scored stays hidden.
    never = np.setdiff1d(written, trainable)
    return [View(np.concatenate([own, never]), own, tail=tail) for own in drawn]


def _trainable(response: Response, positions: Iterable[int], post_num: int | None) -> list[int]:
    """The response's own text, and the first `post_num` pads. On a canvas they may follow the stop token."""
    written, end = response.tokens + response.tail_tokens, len(response.tokens)
    reached = sorted(each for each in positions if each < end or response.full_attention)
    pads = [each for each in reached if written[each] in response.pad_ids]
    text = [each for each in reached if each < end and written[each] not in response.pad_ids]
    return sorted(text + pads[:post_num])
