"""Many layouts as one unpadded run of tokens.

A sequence's clean tokens come first, and then its noised copies. What a token sees is then three spans of the
run: its group's prefix, the clean text before its block, and its own copy of that block. So no mask is ever
as large as the run squared, and sequences pay nothing for their neighbours. The turns of an episode each see
the start of the last one's prefix, so the run grows with the episode's length, and not with its square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlx.kernels import Attend, has_fast_kernels
from rlx.models import flex
from rlx.models.layout import CLEAN, Layout
from rlx.models.network import Entropy
from rlx.models.tiles import TiledAttention

Prefix = tuple[int, ...]


@dataclass(frozen=True)
class Run:
    tokens: np.ndarray
    positions: np.ndarray
    # [tokens, 3, 2]: the start and stop of each span that a token sees. Spans do not overlap.
    spans: np.ndarray
    # Where each prefix and sequence starts or, under full attention, each copy.
    starts: list[int]
    read: np.ndarray
    targets: np.ndarray


def score(
    network: Callable[..., Tensor],
    layouts: Sequence[Layout],
    temperature: float,
    like: Tensor,
    entropy: Entropy = False,
) -> Tensor:
    """All targets' log-probabilities, in order, from one pass. `like` has the network's dtype and device.

    With `entropy` each is a row of two, whose second is the entropy of the tempered distribution.
    """
    run = pack(layouts)
    attention: Attend
    if has_fast_kernels(like):
        attention = flex.FlexAttention(run.spans, like.device)
        padding = attention.length - len(run.tokens)
    else:
        attention, padding = TiledAttention(run.spans, run.starts, like), 0
    tokens, positions, read, targets = (
        torch.from_numpy(column).to(like.device)
        for column in (*np.pad([run.tokens, run.positions], ((0, 0), (0, padding))), run.read, run.targets)
    )
    return network(tokens, positions, attention, read, targets, temperature, entropy)


def pack(layouts: Sequence[Layout]) -> Run:
    if layouts[0].full_attention:
        return _pack_canvases(layouts)
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    places: dict[Prefix, int] = {(): 0}
    starts: list[int] = []
    reads, size, holders = [], 0, _holders(layouts)
    for layout in layouts:
        if (holder := holders[layout.prefix]) not in places:
            order = np.arange(len(holder))
            spans = _spans(layout.blocks(order), np.full_like(order, CLEAN), size, (0, 0))
            parts.append((np.array(holder, dtype=np.int64), order, spans))
            places[holder] = size
            starts.append(size)
            size += len(order)
        order = np.argsort(layout.streams != CLEAN, kind="stable")
        positions, prefix = layout.positions[order], (places[holder], places[holder] + len(layout.prefix))
        spans = _spans(layout.blocks(positions), layout.streams[order], size, prefix)
        parts.append((layout.tokens[order], positions, spans))
        reads.append(size + np.argsort(order)[layout.read])
        if len(order):
            starts.append(size)
        size += len(order)
    tokens, positions, spans = map(np.concatenate, zip(*parts, strict=True))
    targets = np.concatenate([layout.targets for layout in layouts])
    return Run(tokens, positions, spans, starts, np.concatenate(reads), targets)


def _pack_canvases(layouts: Sequence[Layout]) -> Run:
    """They share nothing, and each copy sees only itself, so all their spans can be written at once."""
    sizes = np.array([len(layout.tokens) for layout in layouts])
    tokens, positions, read, targets = map(
        np.concatenate, zip(*((x.tokens, x.positions, x.read, x.targets) for x in layouts), strict=True)
    )
    starts = np.flatnonzero(positions == 0)
    lengths = np.diff(starts, append=len(tokens))
    spans = np.zeros((len(tokens), 3, 2), dtype=np.int64)
    spans[:, 2] = np.stack([starts, starts + lengths], axis=1).repeat(lengths, axis=0)
    read += (sizes.cumsum() - sizes).repeat([len(layout.read) for layout in layouts])
    return Run(tokens, positions, spans, starts.tolist(), read, targets)


def _holders(layouts: Sequence[Layout]) -> dict[Prefix, Prefix]:
    """For each prefix, itself or a longer one that begins with the same blocks."""
    holders: dict[Prefix, Prefix] = {(): ()}
    longest: Prefix = ()
    size = layouts[0].block_size
    # Sorted so, whatever begins with a prefix comes just before it.
    for prefix in sorted(
        {layout.prefix for layout in layouts} - {()}, key=lambda each: (len(each) % size, each)
    )[::-1]:
        if longest[: len(prefix)] != prefix or (len(longest) - len(prefix)) % size:
            longest = prefix
        holders[prefix] = longest
    return holders


def _spans(blocks: np.ndarray, streams: np.ndarray, start: int, prefix: tuple[int, int]) -> np.ndarray:
    """For a sequence that lies in the run from `start`."""
    copies = ((np.diff(blocks, prepend=-1) != 0) | (np.diff(streams, prepend=-1) != 0)).cumsum()
    spans = np.full((len(blocks), 3, 2), start)
    spans[:, 0] = prefix
    spans[:, 1, 1] += np.searchsorted(blocks[streams == CLEAN], blocks)
    spans[:, 2, 0] += np.searchsorted(copies, copies, "left")
    spans[:, 2, 1] += np.searchsorted(copies, copies, "right")
    return spans
