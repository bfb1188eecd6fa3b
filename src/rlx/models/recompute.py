"""Gradient checkpointing: of every layer, or only of those whose activations a GPU has no room for."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlx.errors import require_choice
from rlx.models.fused import is_sharded

# An environment variable, as RLX_ATTENTION is.
RECOMPUTE = "RLX_RECOMPUTE"
# Of the memory that is free once the gradient has its own. The rest allows for fragmentation.
_ACTIVATION_SHARE = 0.7
# For logits, and the backward pass of one layer.
_WORKING_BYTES = 4e9


def is_sparing() -> bool:
    choice = os.environ.get(RECOMPUTE, "all")
    require_choice(RECOMPUTE, choice, ("all", "as_needed"))
    return choice == "as_needed"


def recompute_layers(network: nn.Module, only_as_needed: bool) -> None:
    """The gradient is the same, bit for bit, whichever layers are recomputed."""
    layers = [each for each in network.modules() if isinstance(each, GradientCheckpointingLayer)]
    budget = _Budget(4 * sum(each.numel() for each in network.parameters() if each.requires_grad))
    for layer in layers:
        fits = partial(budget.has_room, layer, layer is layers[0]) if only_as_needed else lambda: False
        layer.forward = partial(_forward, layer.forward, fits)


def _forward(forward: Callable[..., Any], fits: Callable[[], bool], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled() or fits():
        return forward(*args, **options)
    return checkpoint(forward, *args, use_reentrant=False, **options)


class _Budget:
    def __init__(self, gradient_bytes: int) -> None:
        self._reserve = gradient_bytes + _WORKING_BYTES
        self._limit = 0.0

    def has_room(self, layer: nn.Module, starts_pass: bool) -> bool:
        # Ranks that recomputed different layers would gather different weights, and hang.
        if is_sharded(layer):
            return False
        used = torch.cuda.memory_allocated()
        if starts_pass:
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - used
            self._limit = used + _ACTIVATION_SHARE * (free - self._reserve)
        return used < self._limit
