"""Many layouts as one unpadded run of tokens.

A sequence's clean tokens come first, and then its noised copies. What a token sees is then three spans of the
run: its group's prefix, the clean text before its block, and its own copy of that block. So no mask is ever
as large as the run squared, and sequences pay nothing for their neighbours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlx.models import flex
from rlx.models.attention import Attend, has_fast_kernels
from rlx.models.layout import CLEAN, Layout
from rlx.models.tiles import TiledAttention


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
    network: Callable[..., Tensor], layouts: Sequence[Layout], temperature: float, like: Tensor
) -> Tensor:
    """All targets' log-probabilities, in order, from one pass. `like` has the network's dtype and device."""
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
    return network(tokens, positions, attention, read, targets, temperature)


def pack(layouts: Sequence[Layout]) -> Run:
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    prefixes: dict[tuple[int, ...], tuple[int, int]] = {(): (0, 0)}
    starts: list[int] = []
    reads, size = [], 0
    for layout in layouts:
        if layout.prefix not in prefixes:
            order = np.arange(len(layout.prefix))
            spans = _spans(order // layout.block_size, np.full_like(order, CLEAN), size, (0, 0))
            parts.append((np.array(layout.prefix, dtype=np.int64), order, spans))
            prefixes[layout.prefix] = (size, size + len(order))
            starts.append(size)
            size += len(order)
        order = np.argsort(layout.streams != CLEAN, kind="stable")
        positions = layout.positions[order]
        spans = _spans(positions // layout.block_size, layout.streams[order], size, prefixes[layout.prefix])
        parts.append((layout.tokens[order], positions, spans))
        reads.append(size + np.argsort(order)[layout.read])
        starts += range(
            size, size + len(order), layout.block_size if layout.full_attention else len(order) + 1
        )
        size += len(order)
    tokens, positions, spans = map(np.concatenate, zip(*parts, strict=True))
    targets = np.concatenate([layout.targets for layout in layouts])
    return Run(tokens, positions, spans, starts, np.concatenate(reads), targets)


def _spans(blocks: np.ndarray, streams: np.ndarray, start: int, prefix: tuple[int, int]) -> np.ndarray:
    """For a sequence that lies in the run from `start`."""
    copies = ((np.diff(blocks, prepend=-1) != 0) | (np.diff(streams, prepend=-1) != 0)).cumsum()
    spans = np.full((len(blocks), 3, 2), start)
    spans[:, 0] = prefix
    spans[:, 1, 1] += np.searchsorted(blocks[streams == CLEAN], blocks)
    spans[:, 2, 0] += np.searchsorted(copies, copies, "left")
    spans[:, 2, 1] += np.searchsorted(copies, copies, "right")
    return spans
