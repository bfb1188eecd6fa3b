"""How rlx takes over a stock model's attention, and the kernel that it then calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

# (layer, query, key, value, scale) -> output. Each tensor is [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# A model built with this implementation calls the `attend` that its forward pass was given.
# transformers builds no mask for an implementation that it does not know.
DELEGATED = "rlx"

# Not cuDNN, which builds a plan for every new shape. Ours change at every call.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _delegate(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: Attend,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(DELEGATED, _delegate)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A [batch, queries, keys] mask in additive form, which all layers and heads can share."""
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)[:, None]


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Tensors are [batch, heads, tokens, head size]. Keys and values may have fewer heads."""
    sharing = query.shape[1] // key.shape[1]
    if query.is_cuda and sharing > 1:
        # CUDA's memory-efficient kernel takes a mask, but not shared heads.
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    with sdpa_kernel(_KERNELS):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
        )
