"""Passes over the cache on a GPU: FlashAttention reads each slot where it lies, and no mask is built."""

import numpy as np
import torch
from torch import Tensor

from rlx.models.attention import varlen_attention
from rlx.models.network import Network
from rlx.sampling.graphs import Graphs

HEAD_SIZES = range(8, 257, 8)
# Backbones that never wait for the device, which a CUDA graph could not record.
_RECORDABLE = ("llama", "qwen2", "qwen3")
# Fewer tokens than this take no less time, which goes to reading the weights.
_LEAST_TOKENS = 64


class VarlenPasses:
    def __init__(self, network: Network, rows: Tensor, length: int, block_size: int | None) -> None:
        """`rows` is [layers, keys and values, heads, slots x length + 1, head size]."""
        self._network = network
        self._rows = [tuple(layer) for layer in rows.transpose(2, 3)]
        self._device = rows.device
        self._spare_row = rows.shape[3] - 1
        self._length = length
        self._block_size = block_size
        _, query_heads, key_heads, _ = network.attention_shape
        self._sharing = query_heads // key_heads
        recordable = rows.is_cuda and network.model.config.model_type in _RECORDABLE
        self._graphs = Graphs(rows.device) if recordable else None

    def __call__(self, ids: np.ndarray, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Tensor:
        size, count = self._block_size, len(ids)
        window = np.arange(len(slots)).repeat(lengths)
        columns = np.arange(count) - (lengths.cumsum() - lengths)[window]
        positions, first_rows = starts[window] + columns, slots[window] * self._length
        # Decoding steps are alike, so they are padded to a few sizes that can be replayed.
        is_step = (
            size is not None and lengths.max() <= 2 * size and not ((starts % size) | (lengths % size)).any()
        )
        causal = size == 1 and not is_step

        # A segment is a stretch of queries that see the same keys, or a causal window.
        opens = columns == 0
        if size is not None and not causal:
            opens |= positions % size == 0
        edges = np.append(np.flatnonzero(opens), count)
        widest, segments = int(np.diff(edges).max()), len(edges) - 1
        room = _padded(segments, widest) if is_step else segments
        width = room * widest if is_step else count

        table = np.zeros((6, width + 1), dtype=np.int32)
        table[2] = self._spare_row
        table[:3, :count] = ids, positions, first_rows + positions
        # Heads that share keys become extra queries, so each key is read once.
        fold = 1 if causal else self._sharing
        table[3] = count * fold
        table[3:, :segments] = edges[:-1] * fold, first_rows[edges[:-1]], positions[edges[1:] - 1] + 1

        def forward(table: Tensor) -> Tensor:
            return self._forward(table, room, widest, fold, causal)

        if is_step and self._graphs is not None:
            return self._graphs.run(forward, torch.from_numpy(table))[:count]
        return forward(torch.from_numpy(table).to(self._device))[:count]

    def _forward(self, table: Tensor, segments: int, widest: int, fold: int, causal: bool) -> Tensor:
        tokens, positions, rows = table[:3, :-1].long()
        bounds, longest = table[3:, : segments + 1], (widest * fold, self._length)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._rows[layer]
            keys.index_copy_(0, rows, key)
            values.index_copy_(0, rows, value)
            folded = query.unflatten(1, (-1, fold)).transpose(1, 2).flatten(0, 1)
            output = varlen_attention(folded, keys, values, bounds, longest, causal, scale)
            return output.unflatten(0, (-1, fold)).transpose(1, 2).flatten(1, 2)

        return self._network.hidden(tokens, positions, attend)


def _padded(blocks: int, block_size: int) -> int:
    """Eight sizes to each doubling, so at most an eighth is wasted."""
    stride = max(1, _LEAST_TOKENS // block_size, 2 ** (blocks.bit_length() - 1) // 8)
    return blocks + -blocks % stride
