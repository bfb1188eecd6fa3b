"""Whether this rank has a GPU."""

import logging
import os
import re
from functools import cache
from pathlib import Path

from rlx.errors import RlxError

log = logging.getLogger(__name__)

# The oldest driver that runs each major version of CUDA.
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}


@cache
def has_gpu() -> bool:
    """A rank that was given GPUs must not quietly spend days on the CPU beside them."""
    import torch

    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given == "" or torch.cuda.is_available():
        return torch.cuda.is_available()
    if Path("/dev/nvidiactl").exists():
        raise RlxError(why_no_cuda(torch.__version__, torch.version.cuda, _driver()))
    if given:
        log.warning("Running on the CPU: GPUs were assigned (%s), but this machine has no driver.", given)
    return False


def why_no_cuda(torch_version: str, cuda: str | None, driver: str | None) -> str:
    start = f"This machine has an NVIDIA driver, but torch {torch_version} cannot use CUDA."
    least = _LEAST_DRIVER.get((cuda or "").partition(".")[0], 0)
    if cuda is None:
        why = "It was built for the CPU alone. Install a CUDA build"
    elif driver and int(driver.partition(".")[0]) < least:
        why = (
            f"It was built for CUDA {cuda}, which needs driver {least} or later, and this is {driver}. "
            "Loading a CUDA module does not change that. Install torch's build for an older CUDA"
        )
    else:
        why = "Check that `nvidia-smi` shows a GPU in the job, and that a container has --nv"
    return f"{start} {why}, or set launcher.gpus_per_node=0 to run on the CPU."


def _driver() -> str | None:
    file = Path("/proc/driver/nvidia/version")
    found = re.search(r"\s(\d{3,}\.[\d.]+)", file.read_text()) if file.exists() else None
    return found[1] if found else None
