"""The public way to get a model."""

from pathlib import Path

import torch

from rlx.models.checkpoint import read_checkpoint
from rlx.models.network import choose_device, choose_dtype, load_network
from rlx.models.policy import Policy
from rlx.models.source import locate


def load_policy(path: str | Path, dtype: str = "float32", device: torch.device | str | None = None) -> Policy:
    """Load a folder or a hub id. Its config.json decides the family, and none of its code is run.

    `dtype` is float32, bfloat16 or auto. By default the model goes to the current GPU, if there is one.
    """
    device = choose_device(device)
    precision = choose_dtype(dtype, device)
    checkpoint = read_checkpoint(locate(path)[0])
    return Policy(checkpoint, load_network(checkpoint, precision, device).eval())
