"""From a folder to a network, and the public way to get a model."""

from pathlib import Path
from typing import Any

import torch

from rlx.errors import RlxError
from rlx.models.builtin import load_builtin
from rlx.models.checkpoint import Checkpoint, read_checkpoint
from rlx.models.deferred import fill_all
from rlx.models.lora import load_adapter
from rlx.models.network import choose_device, choose_dtype
from rlx.models.policy import Policy
from rlx.models.source import locate
from rlx.models.stock import load_stock


def load_policy(path: str | Path, dtype: str = "float32", device: torch.device | str | None = None) -> Policy:
    """Load a folder or a hub id. Its config.json decides the family, and none of its code is run.

    `dtype` is float32, bfloat16 or auto. By default the model goes to the current GPU, if there is one.
    """
    device = choose_device(device)
    precision = choose_dtype(dtype, device)
    checkpoint = read_checkpoint(locate(path)[0])
    return Policy(checkpoint, load_network(checkpoint, precision, device))


def load_network(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    scalar_head: bool = False,
    *,
    deferred: bool = False,
) -> Any:
    """With its adapters, if it has any. A scalar head is zero unless the checkpoint has one.

    With `deferred`, a listed architecture's weights are left unread, for the caller to `fill`.
    """
    if checkpoint.has_scalar_head and not scalar_head:
        raise RlxError(
            f"{checkpoint.folder} holds a value or reward model, which gives numbers and no tokens. "
            "Give the folder of a policy."
        )
    network = (load_builtin if checkpoint.is_builtin else load_stock)(checkpoint, dtype, device, scalar_head)
    if checkpoint.adapter:
        load_adapter(network, checkpoint)
    if not deferred:
        fill_all(network)
    return network.eval()
