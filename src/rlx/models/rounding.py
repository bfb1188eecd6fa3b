"""Rounding merged weights to bfloat16 without losing what the adapters learnt.

A base model's weights are bfloat16 numbers, and an adapter moves most of them by far less than the gap to the
next. Rounding to the nearest therefore gives the base model back. Stochastic rounding keeps the update on
average, and a layer sums over thousands of weights.
"""

from functools import cache

import torch
from torch import Tensor

# A prime, so that the noise does not repeat from row to row.
_PERIOD = 1_048_573
# bfloat16 is the upper half of float32.
_DROPPED_BITS = 16


def round_stochastically(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in `dtype`. The noise is fixed, so every rank, trainer and sampler gets the same weights."""
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16):
        return weight.to(dtype, copy=True)
    bits, noise = weight.flatten().view(torch.int32), _noise().to(weight.device)
    parts = [((part + noise[: len(part)]) >> _DROPPED_BITS).short() for part in bits.split(_PERIOD)]
    return torch.cat(parts).view(dtype).reshape(weight.shape)


@cache
def _noise() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**_DROPPED_BITS, (_PERIOD,), generator=generator, dtype=torch.int32)
