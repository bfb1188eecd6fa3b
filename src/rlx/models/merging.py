"""From a folder of adapters to a whole model. Importing this needs no torch."""

from pathlib import Path

from rlx.models.adapter import ADAPTER_WEIGHTS, SHIPPED, describe, digest
from rlx.models.checkpoint import Checkpoint, read_checkpoint
from rlx.world import World


def merge(adapter_folder: Path, out_folder: Path, destination: Path | None = None) -> None:
    """Write the base with its adapters added, in the base's layout, and the adapters in a folder beside it.

    The weights are float32, since bfloat16 has no room for most of an update. `destination` is where the
    model will end up, from which the adapters find their base by a relative path.
    """
    from rlx.models.saving import write_file

    checkpoint = read_checkpoint(adapter_folder)
    assert checkpoint.adapter is not None
    write_whole(checkpoint, out_folder, "float32")
    shipped = out_folder / SHIPPED
    shipped.mkdir(exist_ok=True)
    at = (destination or out_folder) / SHIPPED
    files = describe(checkpoint.adapter, at, checkpoint.base, digest(checkpoint.base))
    files[ADAPTER_WEIGHTS] = (checkpoint.folder / ADAPTER_WEIGHTS).read_bytes()
    for name, content in files.items():
        write_file(shipped / name, content)


def write_whole(checkpoint: Checkpoint, out_folder: Path, dtype: str) -> None:
    """The model as plain weights in `dtype`. Of a listed architecture, memory holds one file at a time."""
    import torch

    from rlx.models.deferred import value_of
    from rlx.models.loading import load_network
    from rlx.models.lora import merge_adapter
    from rlx.models.network import choose_dtype
    from rlx.models.writers import writer_for

    cpu = torch.device("cpu")
    precision = choose_dtype(dtype, cpu)
    network = load_network(checkpoint, precision, cpu, checkpoint.has_scalar_head, deferred=True)
    if checkpoint.adapter:
        merge_adapter(network)
    out_folder.mkdir(parents=True, exist_ok=True)
    writer = writer_for(checkpoint, network, precision)
    writer.write(out_folder, lambda name: value_of(network.get_parameter(name)), World())
