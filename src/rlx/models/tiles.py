"""Attention over a packed run with dense masks, on any device.

The run is cut into tiles: some queries of one sequence, and only the keys that they might see.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlx.kernels import as_bias, masked_attention

TILE_QUERIES = 256
# Tiles share a kernel call while padding them to one shape adds at most this much work.
_PADDING_ALLOWED = 1.25


class _Tile(NamedTuple):
    # Indices into the run.
    queries: np.ndarray
    keys: np.ndarray
    # Every query sees every key.
    unmasked: bool


class TiledAttention:
    def __init__(self, spans: np.ndarray, starts: Sequence[int], like: Tensor) -> None:
        self._calls = []
        # Where each token's output lies among the calls' concatenated outputs.
        output_row, rows = np.empty(len(spans), dtype=np.int64), 0
        bounds = torch.from_numpy(spans).to(like.device)
        for group in _similar(list(_cut(spans, starts))):
            query_rows, real_queries = _pad([tile.queries for tile in group])
            output_row[query_rows[real_queries]] = rows + np.flatnonzero(real_queries)
            rows += query_rows.size
            queries, keys, real_keys = (
                torch.from_numpy(each).to(like.device)
                for each in (query_rows, *_pad([tile.keys for tile in group]))
            )
            visible = real_keys[:, None, :]
            if not all(tile.unmasked for tile in group):
                start, stop = bounds[queries].permute(3, 2, 0, 1)[..., None]
                visible = visible & ((start <= keys[:, None]) & (keys[:, None] < stop)).any(0)
            self._calls.append((queries, keys, as_bias(visible, like.dtype)))
        self._output_row = torch.from_numpy(output_row).to(like.device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = []
        for queries, keys, bias in self._calls:
            q, k, v = (
                _take(*pair).transpose(1, 2) for pair in ((query, queries), (key, keys), (value, keys))
            )
            outputs.append(masked_attention(q, k, v, bias, scale).transpose(1, 2).flatten(0, 1))
        return _take(torch.cat(outputs), self._output_row)


def _cut(spans: np.ndarray, starts: Sequence[int]) -> Iterator[_Tile]:
    for start, stop in pairwise([*starts, len(spans)]):
        if (spans[start:stop] == spans[start]).all():
            keys = np.concatenate([np.arange(*span) for span in spans[start].tolist()])
            yield _Tile(np.arange(start, stop), keys, unmasked=True)
            continue
        for queries in np.array_split(np.arange(start, stop), -((start - stop) // TILE_QUERIES)):
            reach = zip(spans[queries, :, 0].min(0), spans[queries, :, 1].max(0), strict=True)
            keys = np.unique(np.concatenate([np.arange(*span) for span in reach]))
            yield _Tile(queries, keys, unmasked=False)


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


def _pad(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Rows filled out with their own last entry, and which entries are real."""
    lengths = np.array([len(row) for row in rows])[:, None]
    columns = np.arange(lengths.max())
    padded = np.concatenate(rows)[lengths.cumsum()[:, None] - lengths + np.minimum(columns, lengths - 1)]
    return padded, columns < lengths


def _take(states: Tensor, indices: Tensor) -> Tensor:
    """states[indices], with a backward pass that adds repeated rows in a fixed order."""
    return functional.embedding(indices, states.flatten(1)).unflatten(-1, states.shape[1:])
