"""Keys and values of the sequences in flight, one slot each, written in place."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlx.models.attention import as_bias, has_fast_kernels, masked_attention
from rlx.models.network import Network
from rlx.sampling import varlen

# Of a GPU's free memory. The rest is for activations and logits.
_MEMORY_SHARE = 0.7


class Window(NamedTuple):
    """Tokens to run in a slot, from position `start`."""

    slot: int
    start: int
    tokens: Sequence[int]


class Cache:
    def __init__(self, network: Network, slots: int, length: int, block_size: int | None) -> None:
        """Makes fewer than `slots` if a GPU has no room for them.

        A token sees its slot up to the end of its own block or, with no `block_size`, of its window.
        """
        self._network = network
        self._block_size = block_size
        weight = network.lm_head.weight
        layers, _, heads, head_size = network.attention_shape
        if weight.is_cuda:
            torch.cuda.empty_cache()
            room = _MEMORY_SHARE * torch.cuda.mem_get_info(weight.device)[0]
            slot_bytes = layers * 2 * heads * length * head_size * weight.element_size()
            slots = max(1, min(slots, int(room // slot_bytes)))
        self.slots = slots
        # Zeros, because a masked key still reaches the softmax, and NaN would survive the mask.
        # The row after the last slot takes what padding writes.
        rows = weight.new_zeros(layers, 2, heads, slots * length + 1, head_size)
        self._states = rows[:, :, :, :-1].unflatten(3, (slots, length)).transpose(2, 3)
        fast = has_fast_kernels(weight) and head_size in varlen.HEAD_SIZES
        self._varlen = varlen.VarlenPasses(network, rows, length, block_size) if fast else None

    def copy(self, source: int, target: int, length: int) -> None:
        if source != target:
            self._states[:, :, target, :, :length] = self._states[:, :, source, :, :length]

    def run(self, windows: Sequence[Window]) -> Tensor:
        """Store the windows' keys and values, and return their hidden states, valid until the next call.

        Slots must ascend.
        """
        slots, starts, lengths = np.array([(slot, start, len(ids)) for slot, start, ids in windows]).T
        ids = np.fromiter(chain.from_iterable(window.tokens for window in windows), np.int64)
        return (self._varlen or self._run_padded)(ids, slots, starts, lengths)

    def _run_padded(
        self, ids: np.ndarray, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> Tensor:
        count, width, reach = len(slots), int(lengths.max()), int((starts + lengths).max())
        rows, columns = (np.arange(width) < lengths[:, None]).nonzero()
        device = self._states.device
        table = torch.from_numpy(np.stack([ids, starts[rows] + columns, slots[rows], rows, columns])).to(
            device
        )
        tokens, positions, slot, row, column = table
        # Decoding uses adjacent slots, which are read without a copy.
        adjacent = slots[-1] - slots[0] + 1 == count
        used = slice(int(slots[0]), int(slots[-1]) + 1) if adjacent else torch.from_numpy(slots).to(device)

        _, query_heads, key_heads, _ = self._network.attention_shape
        sharing = query_heads // key_heads
        places = torch.arange(reach, device=device)
        if self._block_size is None:
            visible = places < torch.from_numpy(starts + lengths).to(device)[:, None, None]
        else:
            blocks = torch.from_numpy((starts[:, None] + np.arange(width)) // self._block_size).to(device)
            visible = (places // self._block_size <= blocks[:, :, None]).repeat(1, sharing, 1)
        bias = as_bias(visible, self._states.dtype)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._states[layer]
            keys[slot, :, positions] = key
            values[slot, :, positions] = value
            heads, size = query.shape[1:]
            padded = query.new_zeros(count, heads, width, size)
            padded[row, :, column] = query
            # Heads that share keys become extra queries, so the cache is never repeated.
            folded = padded.view(count, heads // sharing, sharing * width, size)
            output = masked_attention(folded, keys[used, :, :reach], values[used, :, :reach], bias, scale)
            return output.reshape(padded.shape)[row, :, column]

        return self._network.hidden(tokens, positions, attend)
