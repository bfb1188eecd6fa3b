"""From a folder of adapters to a whole model."""

from pathlib import Path

from rlx.models.adapter import ADAPTER_WEIGHTS, is_adapter
from rlx.models.checkpoint import read_checkpoint
from rlx.world import World

__all__ = ["is_adapter", "merge"]


def merge(adapter_folder: Path, out_folder: Path) -> None:
    """Write the base with its adapters added, in the base's layout and the adapters' dtype, on the CPU."""
    import torch
    from safetensors.torch import load_file

    from rlx.models.loading import load_network
    from rlx.models.lora import merge_adapter
    from rlx.models.writers import writer_for

    checkpoint = read_checkpoint(adapter_folder)
    dtype = next(iter(load_file(checkpoint.folder / ADAPTER_WEIGHTS).values())).dtype
    network = load_network(checkpoint, dtype, torch.device("cpu"), checkpoint.has_scalar_head)
    merge_adapter(network)
    out_folder.mkdir(parents=True, exist_ok=True)
    writer_for(checkpoint, network, dtype).write(out_folder, network.get_parameter, World())
