"""Attention over a packed run on a GPU: one FlexAttention kernel, which skips unseen squares."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlx.errors import RlxError
from rlx.kernels import FALL_BACK
from rlx.models.fused import is_compiling

# The side of the kernel's squares.
SQUARE = 128
# The kernel's smallest head.
_HEAD_SIZE = 16
# Each shape of model is compiled with and without a gradient, and a team can pass torch's limit of eight.
_VARIANTS = 64


class FlexAttention:
    def __init__(self, spans: np.ndarray, device: torch.device) -> None:
        # The run must be padded to this. A single square would be compiled for apart.
        self.length = max(2, -(-len(spans) // SQUARE)) * SQUARE
        padded = np.zeros((self.length, 3, 2), dtype=np.int32)
        # Padding sees only itself.
        padded[:, 2] = np.arange(self.length)[:, None] + [0, 1]
        padded[: len(spans)] = spans
        self.mask = _block_mask(torch.from_numpy(padded).to(device))
        # The compiler cannot tell that every length is whole squares, and would bounds-check each load.
        self._options = {"kernel_options": {"IS_DIVISIBLE": True}} if is_compiling() else {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        size, missing = value.shape[-1], max(0, _HEAD_SIZE - value.shape[-1])
        q, k, v = (
            (functional.pad(states, (0, missing)) if missing else states).contiguous()[None].transpose(1, 2)
            for states in (query, key, value)
        )
        try:
            with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
                output = _kernel()(
                    q, k, v, block_mask=self.mask, scale=scale, enable_gqa=True, **self._options
                )
        except torch._dynamo.exc.TorchDynamoException as error:
            raise RlxError(
                f"FlexAttention did not compile: {error}\nIt needs Triton, a C compiler (gcc, or what "
                "CC names) and Python.h (from python3-dev, or a conda Python) on the compute nodes. "
                f"{FALL_BACK}"
            ) from error
        return output[0].transpose(0, 1)[..., :size]


@functools.cache
def _kernel() -> Callable[..., Tensor]:
    # Without `fullgraph`, a failure would quietly run the uncompiled form, which holds every score at once.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _block_mask(spans: Tensor) -> BlockMask:
    length = len(spans)
    edges = torch.arange(0, length + 1, SQUARE, dtype=spans.dtype, device=spans.device)
    # For each square, how many of its pairs of query and key are visible.
    starts, stops = spans.view(-1, SQUARE * 3, 2, 1).unbind(2)
    pairs = edges.clamp(starts, stops).sum(1).diff()
    full = pairs == SQUARE**2
    bounds = [column.clone() for column in spans.flatten(1).unbind(1)]

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        prefix, clean, own = ((bounds[i][query] <= key) & (key < bounds[i + 1][query]) for i in (0, 2, 4))
        return prefix | clean | own

    return BlockMask.from_kv_blocks(
        *_listed((pairs > 0) & ~full), *_listed(full), BLOCK_SIZE=SQUARE, mask_mod=sees
    )


def _listed(squares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many squares are chosen, and the columns with those first."""
    squares = squares[None, None].int()
    return squares.sum(-1).int(), squares.argsort(dim=-1, descending=True, stable=True).int()
