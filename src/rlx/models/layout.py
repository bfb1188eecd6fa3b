"""The inputs from which a training pass reproduces what the sampler saw at every step.

A token has a position and a stream. Stream 0 is the clean text. Stream r + 1 shows a block as it stood
just before its r-th decoding step. A token sees the clean text of earlier blocks, and its own block in its
own stream. An autoregressive model is the case of one-token blocks and no noised streams. Under full
attention the prompt and the canvas are one block, and there is no clean stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.models.traces import Trace, decoded
from rlx.trajectory import Completion

CLEAN = 0


@dataclass(frozen=True, kw_only=True)
class Layout:
    block_size: int
    # The start of the prompt, which no response changes. A group computes it once.
    prefix: tuple[int, ...]
    # What follows the prefix, ordered by block.
    tokens: np.ndarray
    positions: np.ndarray
    streams: np.ndarray
    # For each scored token: the index in `tokens` whose output predicts it, and its id.
    read: np.ndarray
    targets: np.ndarray
    # Whether there is only one block, whose copies see nothing but themselves.
    full_attention: bool = False

    @property
    def rows(self) -> int:
        """How many rows TraceRL would make of this response: one for each round that scores a token."""
        return len(np.unique(self.streams[self.read]))


def autoregressive_layout(prompt: Sequence[int], completion: Completion) -> Layout:
    order = np.arange(len(completion.tokens))
    return Layout(
        block_size=1,
        prefix=tuple(prompt[:-1]),
        tokens=np.array([prompt[-1], *completion.tokens], dtype=np.int64)[:-1],
        positions=len(prompt) - 1 + order,
        streams=np.full_like(order, CLEAN),
        read=order,
        targets=np.array(completion.tokens, dtype=np.int64),
    )


def filler_layout() -> Layout:
    """The least work that touches every parameter, for a rank that has none but must join a pass."""
    return autoregressive_layout([0], Completion(tokens=[0]))


def trace_layout(trace: Trace, block_size: int, mask_id: int) -> Layout:
    """Blocks count from the first prompt token, as the sampler's do."""
    prompt = trace.prompt
    response, steps = decoded(trace.completion)
    carried = len(prompt) % block_size
    start = len(prompt) - carried
    unfilled = -(carried + len(response)) % block_size

    # Each of these is [blocks, block_size].
    text = np.array([*prompt[start:], *response, *[mask_id] * unfilled], dtype=np.int64).reshape(
        -1, block_size
    )
    offsets = np.arange(text.size).reshape(text.shape)
    scored = np.zeros(text.shape, dtype=bool)
    scored.flat[carried + np.array(trace.scored, dtype=np.int64)] = True
    rounds = _rank_in_row(np.array([*[-np.inf] * carried, *steps, *[np.inf] * unfilled]).reshape(text.shape))
    if carried:
        # The prompt's tokens ranked first. They become round -1, which is never masked.
        rounds[0] -= 1

    # One copy of a block for each round that scores a token in it, and a clean one if another block follows.
    needed = np.zeros((len(text), 1 + block_size), dtype=bool)
    needed[:-1, CLEAN] = True
    block_of_target, column_of_target = scored.nonzero()
    stream_of_target = rounds[scored] + 1
    needed[block_of_target, stream_of_target] = True
    block, stream = needed.nonzero()
    masked = (stream[:, None] != CLEAN) & (rounds[block] >= stream[:, None] - 1)
    copy_number = needed.cumsum().reshape(needed.shape) - 1
    return Layout(
        block_size=block_size,
        prefix=tuple(prompt[:start]),
        tokens=np.where(masked, mask_id, text[block]).ravel(),
        positions=start + offsets[block].ravel(),
        streams=stream.repeat(block_size),
        read=copy_number[block_of_target, stream_of_target] * block_size + column_of_target,
        targets=text[scored],
    )


def canvas_layout(trace: Trace, length: int, mask_id: int, shift: int) -> Layout:
    """A copy of the prompt and of `length` response positions, before each step that scores a token."""
    response, steps = decoded(trace.completion)
    start, unfilled = len(trace.prompt), length - len(response)
    text = np.array([*trace.prompt, *response, *[mask_id] * unfilled], dtype=np.int64)
    committed = np.array([*[-np.inf] * start, *steps, *[np.inf] * unfilled])
    scored = start + np.array(trace.scored, dtype=np.int64)
    replayed, copy_number = np.unique(committed[scored], return_inverse=True)
    return Layout(
        block_size=len(text),
        prefix=(),
        tokens=np.where(committed >= replayed[:, None], mask_id, text).ravel(),
        positions=np.tile(np.arange(len(text)), len(replayed)),
        streams=1 + np.arange(len(replayed)).repeat(len(text)),
        read=copy_number * len(text) + scored - shift,
        targets=text[scored],
        full_attention=True,
    )


def _rank_in_row(values: np.ndarray) -> np.ndarray:
    """For each entry, the number of distinct smaller values in its row."""
    order = values.argsort(axis=1)
    ascending = np.take_along_axis(values, order, axis=1)
    ranks = np.zeros_like(order)
    np.put_along_axis(ranks, order[:, 1:], (ascending[:, 1:] != ascending[:, :-1]).cumsum(axis=1), axis=1)
    return ranks
