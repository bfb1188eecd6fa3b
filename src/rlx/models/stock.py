"""Any other causal model: transformers reads it, since its files may differ from its modules."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from rlx.errors import RlxError
from rlx.models.attention import DELEGATED
from rlx.models.builtin import cast, require_fit
from rlx.models.checkpoint import VALUE_HEAD, Checkpoint
from rlx.models.network import Backbone, Head, Network, ScalarNetwork
from rlx.models.plain import PlainNetwork, PlainScalarNetwork
from rlx.models.support import text_part


@torch.inference_mode(False)
def load_stock(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, scalar_head: bool
) -> Backbone:
    stock = _read(checkpoint, dtype, device)
    head = stock.get_output_embeddings()
    names = {module: name for name, module in stock.named_modules()}
    prefixes = {"model": names[stock.base_model], "lm_head": names[head]}
    network: Backbone
    if scalar_head:
        kind = PlainScalarNetwork if checkpoint.is_plain else ScalarNetwork
        network = kind(stock.base_model, head.weight.shape[1])
        network.value_head.to(device, dtype)
        for file in (file for file, tensors in checkpoint.shards.items() if VALUE_HEAD in tensors):
            with safe_open(checkpoint.base / file, "pt") as shard:
                network.value_head.load_state_dict({"weight": shard.get_tensor(VALUE_HEAD)})
    elif checkpoint.is_plain:
        network, prefixes = PlainNetwork(stock), {"model": ""}
    else:
        network = Network(
            stock.base_model,
            Head(head.weight, stock.config.logits_scaling if checkpoint.model_type == "granite" else 1),
        )
    network.belongs_to(stock, prefixes)
    return network


def _read(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    # Fused kernels have no place for a cap on attention scores.
    own_attention = "eager" if text_part(checkpoint.backbone_config).get("attn_logit_softcapping") else None
    with quiet():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.base,
            dtype=torch.float32 if checkpoint.is_merged else dtype,
            attn_implementation=own_attention if checkpoint.is_plain else DELEGATED,
            # Blank, or a published repetition penalty would change what is drawn.
            generation_config=GenerationConfig(),
            trust_remote_code=False,
            # Or on a GPU transformers fetches kernels from the hub, and runs them.
            use_kernels=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    stock, report = loaded
    wrong = {
        *report["missing_keys"],
        *report["unexpected_keys"],
        *(key for key, *_ in report["mismatched_keys"]),
    }
    require_fit(checkpoint, wrong - {VALUE_HEAD})
    for parameter in stock.parameters():
        # transformers keeps a few parameters in float32.
        own = dtype if checkpoint.is_merged else parameter.dtype
        parameter.data = cast(checkpoint, parameter.data, own, device)
    stock.to(device)
    # A padding id would silently zero the gradient of that token's embedding.
    stock.get_input_embeddings().padding_idx = None
    if checkpoint.is_plain and _sees_ahead(stock):
        raise RlxError(f"The model in {checkpoint.base} lets a token see later ones. Use a causal model.")
    return stock


@torch.enable_grad()
def _sees_ahead(stock: Any) -> bool:
    """transformers also loads encoders as causal models. In a true one this gradient is exactly zero."""
    embedded: list[Tensor] = []
    with stock.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[-1])):
        logits = stock(input_ids=torch.tensor([[3, 4, 5]], device=stock.device), use_cache=False).logits
    (gradient,) = torch.autograd.grad(logits[0, 0].float().square().sum(), embedded[0])
    return bool(gradient[0, 1:].abs().sum() > 0)


@contextmanager
def quiet() -> Iterator[None]:
    """No progress bars in job logs, and no report of what we check ourselves."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        # Saving imports DeepSpeed, which logs to the standard output that it finds.
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
