"""The attention kernels that sampler and trainer share."""

import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlx.errors import require_choice

# (layer, query, key, value, scale) -> output. Each tensor is [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# An environment variable, because it concerns a site's GPUs and holds for every model that a job loads.
SETTING = "RLX_ATTENTION"
FALL_BACK = f"Set +launcher.env.{SETTING}=dense to use dense masks, which are slower and run anywhere."

# Not cuDNN, which builds a plan for every new shape. Ours change at every call.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def has_fast_kernels(like: Tensor) -> bool:
    """Whether a network of this dtype and device does without dense masks."""
    choice = os.environ.get(SETTING, "auto")
    require_choice(SETTING, choice, ("auto", "dense"))
    if choice == "dense" or not like.is_cuda or like.dtype != torch.bfloat16:
        return False
    return torch.version.hip is None and torch.cuda.get_device_capability(like.device) >= (8, 0)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A [batch, queries, keys] mask in additive form, which all layers and heads can share."""
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)[:, None]


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Tensors are [batch, heads, tokens, head size]. Keys and values may have fewer heads."""
    sharing = query.shape[1] // key.shape[1]
    if query.is_cuda and sharing > 1:
        # CUDA's memory-efficient kernel takes a mask, but not shared heads.
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    # That kernel's backward pass adds in no fixed order, and float32 is chosen for exactness.
    repeatable = query.is_cuda and query.requires_grad and query.dtype == torch.float32
    with sdpa_kernel(SDPBackend.MATH if repeatable else _KERNELS):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
        )


def partial_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """`masked_attention` on a CPU, and the log-sum-exp of each query's scores, in a last dimension of 1."""
    output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=bias, scale=scale
    )
    return output, logsumexp[..., None]


def merged(output: Tensor, logsumexp: Tensor, other: Tensor, other_logsumexp: Tensor) -> Tensor:
    """Attention to two sets of keys, from the attention to each."""
    return output.lerp(other, (other_logsumexp - logsumexp).sigmoid().to(output.dtype))


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor,
    longest: tuple[int, int],
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """FlashAttention without a gradient, and its log-sum-exp. Tensors are [tokens, heads, head size or 1].

    Column i of `segments` has a segment's first query, first key and number of keys. Its queries end where
    the next column's start, and the last column only ends them. `longest` bounds its queries and its keys.
    """
    queries, keys, counts = segments
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, queries, keys, *longest, 0.0, causal, False, scale=scale, seqused_k=counts[:-1]
    )
    return output, logsumexp.movedim(0, -1)[..., None]
