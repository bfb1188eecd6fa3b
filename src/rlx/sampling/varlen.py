"""Passes over the cache on a GPU: FlashAttention reads each slot where it lies, and no mask is built."""

import functools

import numpy as np
import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.kernels import FALL_BACK, merged, varlen_attention
from rlx.sampling.graphs import Graphs
from rlx.sampling.network import Decoder

HEAD_SIZES = range(8, 257, 8)
# Fewer tokens than this take no less time, which goes to reading the weights.
_LEAST_TOKENS = 64
# The most blocks that read a shared prompt together.
_BLOCKS_TOGETHER = 16


class VarlenPasses:
    def __init__(self, network: Decoder, rows: Tensor, length: int, block_size: int | None) -> None:
        """`rows` is [layers, keys and values, heads, rows, head size]. `length` bounds a sequence's."""
        self._network = network
        self._rows = [tuple(layer) for layer in rows.transpose(2, 3)]
        self._device = rows.device
        self._spare_row = rows.shape[3] - 1
        self._length = length
        self._block_size = block_size
        _, query_heads, key_heads, _ = network.attention_shape
        self._sharing = query_heads // key_heads
        recordable = rows.is_cuda and network.is_recordable
        require_shared_keys(rows.device, rows.dtype)
        self._graphs = Graphs(rows.device) if recordable else None

    def after_prompts(
        self,
        ids: np.ndarray,
        first_rows: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        prompt_rows: np.ndarray,
        prompt_lengths: np.ndarray,
    ) -> Tensor:
        """For windows whose first keys lie elsewhere. Those of a prompt run side by side, to read it once."""
        require_partial_attention(self._device, self._rows[0][0].dtype)
        windows, tokens = (each.argsort(kind="stable") for each in (prompt_rows, prompt_rows.repeat(lengths)))
        # Sent before the pass, since a copy from the host waits for the device.
        back = torch.from_numpy(tokens.argsort()).to(self._device)
        prompts = np.stack([prompt_rows, prompt_lengths])[:, windows]
        return self(ids[tokens], first_rows[windows], starts[windows], lengths[windows], prompts)[back]

    def __call__(
        self,
        ids: np.ndarray,
        first_rows: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        prompts: np.ndarray | None = None,
    ) -> Tensor:
        size, count = self._block_size, len(ids)
        window = np.arange(len(starts)).repeat(lengths)
        columns = np.arange(count) - (lengths.cumsum() - lengths)[window]
        positions, first_rows = starts[window] + columns, first_rows[window]
        places = positions if prompts is None else positions - prompts[1, window]
        # Decoding steps are alike, so they are padded to a few sizes that can be replayed.
        is_step = size is not None and lengths.max() <= 2 * size and not (lengths % size).any()
        causal = size == 1 and not is_step

        # A segment is a stretch of queries that see the same keys, or a causal window.
        opens = columns == 0
        if size is not None and not causal:
            opens |= (lengths[window] - columns) % size == 0
        edges = np.append(np.flatnonzero(opens), count)
        widest, segments = int(np.diff(edges).max()), len(edges) - 1
        room = _padded(segments, widest) if is_step else segments
        width = room * widest if is_step else count

        # Tokens, positions and rows, and then the segments of each attention.
        table = np.zeros((6 if prompts is None else 9, width + 1), dtype=np.int32)
        table[2] = self._spare_row
        table[:3, :count] = ids, positions, first_rows + places
        # Heads that share keys become extra queries, so each key is read once.
        fold = 1 if causal else self._sharing
        table[3::3], table[4::3] = count * fold, self._spare_row
        table[3:6, :segments] = edges[:-1] * fold, first_rows[edges[:-1]], places[edges[1:] - 1] + 1
        if prompts is not None:
            followed = prompts[:, window[edges[:-1]]]
            leads = (np.diff(followed[0], prepend=-1) != 0) | (np.arange(segments) % _BLOCKS_TOGETHER == 0)
            table[6:, : leads.sum()] = edges[:-1][leads] * fold, *followed[:, leads]

        def forward(table: Tensor) -> Tensor:
            return self._forward(table, room, widest, fold, causal)

        if is_step and self._graphs is not None:
            return self._graphs.run(forward, torch.from_numpy(table))[:count]
        return forward(torch.from_numpy(table).to(self._device))[:count]

    def _forward(self, table: Tensor, segments: int, widest: int, fold: int, causal: bool) -> Tensor:
        tokens, positions, rows = table[:3, :-1].long()
        bounds, longest = table[3:6, : segments + 1], (widest * fold, self._length)
        prompts, together = table[6:, : segments + 1], (_BLOCKS_TOGETHER * widest * fold, self._length)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._rows[layer]
            keys.index_copy_(0, rows, key)
            values.index_copy_(0, rows, value)
            folded = query.unflatten(1, (-1, fold)).transpose(1, 2).flatten(0, 1)
            output, logsumexp = varlen_attention(folded, keys, values, bounds, longest, causal, scale)
            if len(prompts):
                shared = varlen_attention(folded, keys, values, prompts, together, False, scale)
                output = merged(output, logsumexp, *shared)
            return output.unflatten(0, (-1, fold)).transpose(1, 2).flatten(1, 2)

        return self._network.hidden(tokens, positions, attend)


@functools.cache
def require_shared_keys(device: torch.device, dtype: torch.dtype) -> None:
    """Blocks of one slot start at the same key, which FlashAttention allows but torch does not promise.

    So it is tried once. With equal scores, each query gets the mean of the values that it sees.
    """
    segments = torch.tensor([[0, 2, 4, 6], [0, 0, 8, 16], [2, 4, 3, 0]], dtype=torch.int32, device=device)
    values = torch.arange(17, dtype=dtype, device=device)[:, None, None].repeat(1, 1, 64)
    zeros = torch.zeros_like(values)
    found, _ = varlen_attention(zeros[:6], zeros, values, segments, (2, 8), False, 1.0)
    if not torch.allclose(found[::2, 0, 0], values.new_tensor([0.5, 1.5, 9]), atol=0.1):
        raise RlxError(f"The FlashAttention of torch {torch.__version__} misreads rlx's cache. {FALL_BACK}")


@functools.cache
def require_partial_attention(device: torch.device, dtype: torch.dtype) -> None:
    """Nor does it promise that slots may come in any order, or how the log-sum-exp is laid out.

    With equal scores, that is the logarithm of the number of keys.
    """
    segments = torch.tensor([[0, 2, 4, 6], [8, 0, 4, 16], [2, 4, 3, 0]], dtype=torch.int32, device=device)
    values = torch.arange(17, dtype=dtype, device=device)[:, None, None].repeat(1, 2, 64)
    zeros = torch.zeros_like(values)
    found, logsumexp = varlen_attention(zeros[:6], zeros, values, segments, (2, 8), False, 1.0)
    if not (
        torch.allclose(found[::2, 0, 0], values.new_tensor([8.5, 1.5, 5]), atol=0.1)
        and logsumexp.shape == (6, 2, 1)
        and torch.allclose(logsumexp[::2].exp(), segments[2, :3, None, None].float(), atol=0.1)
    ):
        raise RlxError(
            f"The FlashAttention of torch {torch.__version__} misreads shared prompts. "
            "Set +launcher.env.RLX_SHARE_PROMPTS=0 to give each sample its own copy."
        )


def _padded(blocks: int, block_size: int) -> int:
    """Eight sizes to each doubling, so at most an eighth is wasted."""
    stride = max(1, _LEAST_TOKENS // block_size, 2 ** (blocks.bit_length() - 1) // 8)
    return blocks + -blocks % stride
