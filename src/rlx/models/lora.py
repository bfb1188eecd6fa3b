"""peft's LoRA layers in a network.

Samplers run them unmerged, as the trainer does: adding them to bfloat16 weights cannot be exact, and
sampler and trainer would part.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlx.errors import RlxError, require
from rlx.models.adapter import ADAPTER_WEIGHTS, PREFIX, Adapter
from rlx.models.checkpoint import VALUE_HEAD, Checkpoint
from rlx.models.config import LoraConfig
from rlx.models.deferred import fill, transform
from rlx.models.rounding import round_stochastically


def choose_adapter(network: Any, checkpoint: Checkpoint, cfg: LoraConfig) -> Adapter:
    assert cfg.rank is not None
    layers = _linear_layers(network, checkpoint)
    kinds = {own: name.rpartition(".")[2] for own, name in layers.items()}
    known = sorted(set(kinds.values()))
    targets = cfg.targets or known
    require(set(targets) <= set(known), "trainer.lora.targets", targets, f"among {', '.join(known)}")
    chosen = tuple(sorted(own for own, kind in kinds.items() if kind in targets))
    return Adapter(cfg.rank, 2.0 * cfg.rank if cfg.alpha is None else cfg.alpha, chosen)


def add_adapter(network: Any, checkpoint: Checkpoint, adapter: Adapter, seed: int = 0) -> None:
    """New adapters, which change no output yet. Only they and a scalar head are left trainable."""
    import peft

    layers = _linear_layers(network, checkpoint)
    if unknown := set(adapter.layers) - layers.keys():
        raise RlxError(f"The adapters in {checkpoint.folder} name {min(unknown)}, which their base lacks.")
    names = [layers[own] for own in adapter.layers]
    config = peft.LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,  # type: ignore[arg-type]
        target_modules=names,
        fan_in_fan_out=isinstance(network.get_submodule(names[0]), Conv1D),
    )
    # peft draws on the CPU, from torch's global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        peft.inject_adapter_in_model(config, network)
    if hasattr(network, "value_head"):
        network.value_head.requires_grad_(True)
    network.adapter = adapter


def load_adapter(network: Any, checkpoint: Checkpoint) -> None:
    assert checkpoint.adapter is not None
    add_adapter(network, checkpoint, checkpoint.adapter)
    stored = load_file(checkpoint.folder / ADAPTER_WEIGHTS)
    wanted = {saved: network.get_parameter(name) for saved, name in saved_names(network, checkpoint).items()}
    if not checkpoint.has_scalar_head:
        wanted.pop(PREFIX + VALUE_HEAD, None)
    if _shapes(stored) != _shapes(wanted):
        raise RlxError(f"{checkpoint.folder / ADAPTER_WEIGHTS} does not fit its config. Restore both.")
    with torch.no_grad():
        for name, parameter in wanted.items():
            fill(parameter)
            parameter.copy_(stored[name])


def merge_adapter(network: Any) -> None:
    """Add the adapters to the weights, rounding once and without bias, and remove them."""
    for name, layer in _adapted(network).items():
        layer.lora_A.float(), layer.lora_B.float()
        transform(layer.base_layer.weight, partial(_merged, layer))
        network.set_submodule(name, layer.base_layer)
    del network.peft_config
    network.adapter = None
    network.unfreeze()


def saved_names(network: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """What an adapter folder holds: the parameters' names, by their names in peft's file."""
    names = {
        f"{PREFIX}{checkpoint.layer_name(network.stock_name(name))}.{part}.weight": (
            f"{name}.{part}.default.weight"
        )
        for name in _adapted(network)
        for part in ("lora_A", "lora_B")
    }
    return names | ({PREFIX + VALUE_HEAD: VALUE_HEAD} if hasattr(network, "value_head") else {})


@torch.no_grad()
def _merged(layer: Any, weight: Tensor) -> Tensor:
    return round_stochastically(weight.float() + layer.get_delta_weight("default"), weight.dtype)


def _adapted(network: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}


def _linear_layers(network: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """The backbone's, with or without adapters, by the names that the model's own code gives them."""
    names = [
        name.removesuffix(".base_layer")
        for name, layer in network.backbone_modules()
        if isinstance(layer, nn.Linear | Conv1D) and ".lora_" not in name
    ]
    return {checkpoint.layer_name(network.stock_name(name)): name for name in names}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
