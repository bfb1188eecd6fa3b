"""Passes over the cache on any device: windows are padded to one width, under a dense mask."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from rlx.kernels import as_bias, masked_attention, merged, partial_attention
from rlx.sampling.network import Decoder


class SharedPrompts(NamedTuple):
    # [layers, keys and values, prompts, heads, length, head size]
    states: Tensor
    # For each window, which of them it follows, and how long that is.
    numbers: np.ndarray
    lengths: np.ndarray


def run_padded(
    network: Decoder,
    states: Tensor,
    block_size: int | None,
    ids: np.ndarray,
    slots: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    prompts: SharedPrompts | None = None,
) -> Tensor:
    """`states` is [layers, keys and values, slots, heads, length, head size]."""
    _, query_heads, key_heads, _ = network.attention_shape
    sharing, width = query_heads // key_heads, int(lengths.max())
    rows, columns = (np.arange(width) < lengths[:, None]).nonzero()
    firsts = starts - prompts.lengths if prompts else starts
    table = np.stack([ids, starts[rows] + columns, slots[rows], firsts[rows] + columns])
    tokens, positions, slot, place = torch.from_numpy(table).to(states.device)

    stops = (firsts + lengths)[:, None]
    if block_size is not None:
        stops = np.tile(stops - (lengths[:, None] - 1 - np.arange(width)) // block_size * block_size, sharing)
        # Padding sees no more than its window does.
        stops = np.minimum(stops, (firsts + lengths)[:, None])
    own = _Batch(states, sharing, slots, rows, columns, stops)
    shared = _by_prompt(prompts, sharing, rows) if prompts else None

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = states[layer]
        keys[slot, :, place] = key
        values[slot, :, place] = value
        if shared is None:
            return own.unpadded(masked_attention(*own.inputs(layer, query), scale))
        parts = [
            batch.unpadded(result)
            for batch in (own, shared)
            for result in partial_attention(*batch.inputs(layer, query), scale)
        ]
        return merged(*parts)

    return network.hidden(tokens, positions, attend)


class _Batch:
    """Each token is a query at (row, column). Row i reads `slots[i]` up to `stops[i]`."""

    def __init__(
        self,
        states: Tensor,
        sharing: int,
        slots: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        stops: np.ndarray,
    ) -> None:
        device, reach = states.device, int(stops.max())
        self._states = states[:, :, :, :, :reach]
        width, key_heads = int(columns.max()) + 1, states.shape[3]
        # Heads that share keys become extra queries, so the cache is never repeated.
        key_head, copy = np.divmod(np.arange(key_heads * sharing), sharing)
        rows, queries = rows[:, None], copy * width + columns[:, None]
        # Padding repeats the first query.
        sources = np.zeros((len(slots), key_heads, sharing * width), dtype=np.int64)
        sources[rows, key_head, queries] = np.arange(queries.size).reshape(queries.shape)
        self._sources = torch.from_numpy(sources).to(device)
        self._results = torch.from_numpy((rows * sharing * width + queries) * key_heads + key_head).to(device)
        # Decoding uses adjacent slots, which are read without a copy.
        adjacent = slots[-1] - slots[0] + 1 == len(slots)
        self._used = (
            slice(int(slots[0]), int(slots[-1]) + 1) if adjacent else torch.from_numpy(slots).to(device)
        )
        visible = torch.arange(reach, device=device) < torch.from_numpy(stops).to(device)[:, :, None]
        self._bias = as_bias(visible, states.dtype)

    def inputs(self, layer: int, query: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        keys, values = self._states[layer, :, self._used]
        return embedding(self._sources, query.flatten(0, 1)), keys, values, self._bias

    def unpadded(self, output: Tensor) -> Tensor:
        # The kernels lay their output out by query and then by head.
        return embedding(self._results, output.transpose(1, 2).flatten(0, 2))


def _by_prompt(prompts: SharedPrompts, sharing: int, windows: np.ndarray) -> _Batch:
    """A row for each prompt, with the tokens of all its samples. `windows` has each token's window."""
    first, last = prompts.numbers.min(), prompts.numbers.max()
    rows = prompts.numbers[windows] - first
    order = rows.argsort(kind="stable")
    columns = np.empty_like(rows)
    columns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    stops = np.ones((last - first + 1, 1), dtype=np.int64)
    stops[prompts.numbers - first, 0] = prompts.lengths
    return _Batch(prompts.states, sharing, np.arange(first, last + 1), rows, columns, stops)
