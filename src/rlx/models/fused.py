"""Decoder layers with their element-wise work fused into few GPU kernels.

Stock norms, rotary embeddings and the MLP's gate are some thirty kernels a layer.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rlx.errors import RlxError, require_choice
from rlx.kernels import Attend, has_fast_kernels
from rlx.models.norms import fuse_norms

# An environment variable, as RLX_ATTENTION is.
COMPILE = "RLX_COMPILE"
_PLAIN_LAYERS = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")
# Each shape of model is compiled with and without a gradient, and a team can pass torch's limit of eight.
_VARIANTS = 64


def is_compiling() -> bool:
    choice = os.environ.get(COMPILE, "0")
    require_choice(COMPILE, choice, ("0", "1"))
    return choice == "1"


def fuse(network: nn.Module) -> None:
    """For a network on a GPU."""
    fuse_norms(network)
    if is_compiling() and has_fast_kernels(next(network.parameters())):
        compile_layers(network)


def compile_layers(network: nn.Module) -> None:
    for name, stock in list(network.named_modules()):
        if type(stock).__name__ in _PLAIN_LAYERS:
            network.set_submodule(name, CompiledLayer(stock))
        elif isinstance(stock, Fusable):
            stock.fuses = True


def is_sharded(module: nn.Module) -> bool:
    """Whether ZeRO-3 gathers its weights from all ranks at each call."""
    return hasattr(next(module.parameters()), "ds_id")


class Fusable(nn.Module):
    """A module of ours that has element-wise work to compile."""

    fuses = False

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return _run_compiled(function, *arguments) if self.fuses else function(*arguments)


class CompiledLayer(GradientCheckpointingLayer):
    """A stock layer's modules, run as two compiled halves around the caller's attention."""

    self_attn: Any

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any
    ) -> Tensor:
        hidden, (cos, sin) = hidden_states[0], (each[0] for each in position_embeddings)
        query, key, value = self._run(_before_attention, hidden, cos, sin)
        attended = attend(self.self_attn.layer_idx, query, key, value, self.self_attn.scaling)
        return self._run(_after_attention, hidden, attended.flatten(1))[None]

    def _run(self, half: Callable[..., Any], *tensors: Tensor) -> Any:
        # The compiler cannot see through ZeRO-3's hooks.
        return half(self, *tensors) if is_sharded(self) else _run_compiled(half, self, *tensors)


def _run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    for argument in arguments:
        if isinstance(argument, Tensor):
            # One kernel serves every number of tokens.
            torch._dynamo.maybe_mark_dynamic(argument, 0)
    try:
        with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
            return _compiled(function)(*arguments)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise RlxError(
            f"The model's layers did not compile. That needs Triton, a C compiler and Python.h: {error}\n"
            f"Set +launcher.env.{COMPILE}=0 to run them as they are."
        ) from error


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Otherwise the order of a sum is chosen by timing, and a resumed run would round differently.
    return torch.compile(function, fullgraph=True, options={"deterministic": True})


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    query, key, value = (
        projection(normed).unflatten(1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return _rotated(query, cos, sin), _rotated(key, cos, sin), value


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(attended)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
