"""How each kind of network is saved."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.adapter import ADAPTER_WEIGHTS, describe, digest
from rlx.models.checkpoint import Checkpoint
from rlx.models.files import CONFIG, companions
from rlx.models.lora import saved_names
from rlx.models.network import Backbone
from rlx.models.saving import Snapshot, WeightsWriter, carry_out, on_host, write_file, write_together
from rlx.models.stock import quiet
from rlx.world import World


class Writer(Protocol):
    def write(
        self, folder: Path, weight: Callable[[str], Tensor], world: World, snapshot: Snapshot | None = None
    ) -> None:
        """Collective, as `weight` is, which fetches a parameter of the network by name."""


def writer_for(source: Checkpoint, network: Any, dtype: torch.dtype) -> Writer:
    """To be made before ZeRO-3 empties the network's parameters."""
    if network.adapter:
        return AdapterWriter(source, network)
    if not source.is_builtin:
        return StockWriter(source, network)
    return WeightsWriter(source, network, dtype)


class AdapterWriter:
    def __init__(self, source: Checkpoint, network: Any) -> None:
        self._names = saved_names(network, source)
        self._describe = partial(describe, network.adapter, base=source.base, base_digest=digest(source.base))

    def write(
        self, folder: Path, weight: Callable[[str], Tensor], world: World, snapshot: Snapshot | None = None
    ) -> None:
        tensors = {saved: partial(weight, name) for saved, name in self._names.items()}
        write_together(folder, {ADAPTER_WEIGHTS: tensors, **self._describe(folder)}, world, snapshot)


class StockWriter:
    """transformers writes the weights, on the first rank, which holds them all in its main memory."""

    def __init__(self, source: Checkpoint, network: Backbone) -> None:
        self._stock = network.stock
        self._names = {network.stock_name(name): name for name, _ in network.named_parameters()}
        own = set(network.parameters())
        # Stored buffers, and the output head that a scalar head stands in for.
        self._constants = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in network.stock.state_dict(keep_vars=True).items()
            if tensor not in own
        }
        self._files = companions(source.base)

    def write(
        self, folder: Path, weight: Callable[[str], Tensor], world: World, snapshot: Snapshot | None = None
    ) -> None:
        tensors = dict(self._constants)
        for stored, name in self._names.items():
            tensor = weight(name)
            if world.leads:
                tensors[stored] = on_host(tensor, snapshot)
        # These replace transformers' own, so the same rank writes them.
        others = [partial(write_file, folder / name, content) for name, content in self._files.items()]
        carry_out([partial(self._save, folder, tensors), *others] if world.leads else [], world, snapshot)

    def _save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        try:
            with quiet():
                self._stock.save_pretrained(folder, state_dict=tensors)
            for file in folder.glob("*.safetensors"):
                # safetensors makes private files.
                file.chmod((folder / CONFIG).stat().st_mode)
        except (OSError, SafetensorError) as error:
            raise RlxError(f"Cannot write {folder}: {error}. Check the free space and your quota.") from error
