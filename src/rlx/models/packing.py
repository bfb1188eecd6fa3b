"""Many layouts as one unpadded run of tokens, and attention over that run.

Attention is cut into tiles: some queries, and only the keys that they might see. So no mask is ever as
large as the run squared, and sequences pay nothing for their neighbours.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlx.models.attention import as_bias, masked_attention
from rlx.models.layout import CLEAN, Layout

TILE_QUERIES = 1024
# Tiles share a kernel call while padding them to one shape adds at most this much work.
_PADDING_ALLOWED = 1.25


@dataclass(frozen=True)
class _Tile:
    # Indices into the run.
    queries: np.ndarray
    keys: np.ndarray
    # Every query sees every key.
    unmasked: bool = False


def score(
    network: Callable[..., Tensor], layouts: Sequence[Layout], temperature: float, like: Tensor
) -> Tensor:
    """All targets' log-probabilities, in order, from one pass. `like` has the network's dtype and device."""
    columns: list[np.ndarray] = []
    tiles: list[_Tile] = []
    prefixes: dict[tuple[int, ...], np.ndarray] = {}
    reads, size = [], 0

    def append(layout: Layout, rows: Sequence[np.ndarray], context: np.ndarray) -> np.ndarray:
        nonlocal size
        tokens, positions, streams = rows
        indices = size + np.arange(len(tokens))
        size += len(tokens)
        columns.append(np.stack([tokens, positions, positions // layout.block_size, streams]))
        if layout.full_attention:
            tiles.extend(_Tile(copy, copy, unmasked=True) for copy in indices.reshape(-1, layout.block_size))
        else:
            tiles.extend(_cut(indices, streams, context, layout.block_size))
        return indices

    for layout in layouts:
        if layout.prefix not in prefixes:
            order = np.arange(len(layout.prefix))
            rows = (np.array(layout.prefix, dtype=np.int64), order, np.full_like(order, CLEAN))
            prefixes[layout.prefix] = append(layout, rows, context=order[:0])
        indices = append(layout, (layout.tokens, layout.positions, layout.streams), prefixes[layout.prefix])
        reads.append(indices[layout.read])

    tokens, positions, blocks, streams = torch.from_numpy(np.concatenate(columns, axis=1)).to(like.device)
    read = torch.from_numpy(np.concatenate(reads)).to(like.device)
    targets = torch.from_numpy(np.concatenate([layout.targets for layout in layouts])).to(like.device)
    attention = _TiledAttention(tiles, blocks, streams, like.dtype)
    return network(tokens, positions, attention, read, targets, temperature)


def _cut(indices: np.ndarray, streams: np.ndarray, context: np.ndarray, block_size: int) -> Iterator[_Tile]:
    # Cuts fall between copies of a block, so from before a tile only clean keys are needed.
    stride = max(1, TILE_QUERIES // block_size) * block_size
    for first in range(0, len(indices), stride):
        queries = indices[first : first + stride]
        yield _Tile(queries, np.concatenate([context, indices[:first][streams[:first] == CLEAN], queries]))


def _similar(tiles: Sequence[_Tile]) -> Iterator[list[_Tile]]:
    group: list[_Tile] = []
    work = most_queries = 0
    for tile in sorted(tiles, key=lambda tile: len(tile.keys)):
        queries, keys = len(tile.queries), len(tile.keys)
        if (len(group) + 1) * max(most_queries, queries) * keys > _PADDING_ALLOWED * (work + queries * keys):
            yield group
            group, work, most_queries = [], 0, 0
        group.append(tile)
        work, most_queries = work + queries * keys, max(most_queries, queries)
    yield group


def _pad(rows: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows filled out with their own last entry, and which entries are real."""
    lengths = np.array([len(row) for row in rows])[:, None]
    columns = np.arange(lengths.max())
    padded = np.concatenate(rows)[lengths.cumsum()[:, None] - lengths + np.minimum(columns, lengths - 1)]
    return torch.from_numpy(padded).to(device), torch.from_numpy(columns < lengths).to(device)


class _TiledAttention:
    def __init__(self, tiles: Sequence[_Tile], blocks: Tensor, streams: Tensor, dtype: torch.dtype) -> None:
        self._calls = []
        # Where each token's output lies among the calls' concatenated outputs.
        self._output_row = torch.empty_like(blocks)
        rows = 0
        for group in _similar(tiles):
            queries, real_queries = _pad([tile.queries for tile in group], blocks.device)
            keys, real_keys = _pad([tile.keys for tile in group], blocks.device)
            visible = real_keys[:, None, :]
            if not all(tile.unmasked for tile in group):
                query, key = queries[:, :, None], keys[:, None, :]
                earlier_and_clean = (blocks[key] < blocks[query]) & (streams[key] == CLEAN)
                same_copy = (blocks[key] == blocks[query]) & (streams[key] == streams[query])
                visible = (earlier_and_clean | same_copy) & visible
            self._calls.append((queries, keys, as_bias(visible, dtype)))
            self._output_row[queries[real_queries]] = rows + real_queries.flatten().nonzero()[:, 0]
            rows += queries.numel()

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = []
        for queries, keys, bias in self._calls:
            q, k, v = (
                _take(*pair).transpose(1, 2) for pair in ((query, queries), (key, keys), (value, keys))
            )
            outputs.append(masked_attention(q, k, v, bias, scale).transpose(1, 2).flatten(0, 1))
        return _take(torch.cat(outputs), self._output_row)


def _take(states: Tensor, indices: Tensor) -> Tensor:
    """states[indices], with a backward pass that adds repeated rows in a fixed order."""
    return functional.embedding(indices, states.flatten(1)).unflatten(-1, states.shape[1:])
