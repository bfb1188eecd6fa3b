"""How much memory a job can have, in bytes: on this machine, or on Slurm's nodes."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rlx.config.launcher import Resources
from rlx.launchers import slurm

GIB = 2**30
# The largest variant of each type, in GiB. Slurm itself does not know a GPU's memory.
_GPU_MEMORY = {
    **{"t4": 16, "p100": 16, "l4": 24, "a10": 24, "a30": 24, "v100": 32, "a40": 48, "a6000": 48, "l40": 48},
    **{"l40s": 48, "a100": 80, "h100": 94, "h200": 141, "gh200": 144, "b200": 192, "gb200": 192},
}


@dataclass(frozen=True)
class Hardware:
    """None is unknown."""

    # Of the largest node.
    host: float | None = None
    gpu: float | None = None
    # What a job gets on each node if it asks for no memory. None is no limit.
    default_host: float | None = None


def this_machine(with_gpus: bool) -> Hardware:
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    swap = re.search(r"SwapTotal:\s*(\d+)", Path("/proc/meminfo").read_text())
    cards = []
    if with_gpus and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        cards = re.findall(r"\d+", subprocess.run(query, capture_output=True, text=True).stdout)
    return Hardware(
        host + 1024 * int(swap[1] if swap else 0), max(map(int, cards)) * 2**20 if cards else None
    )


def partition_nodes(resources: Resources) -> Hardware:
    """The nodes of the partition that a job asks for."""
    listed = slurm.call("sinfo", "--noheader", "--exact", "--format=%P|%m|%G").splitlines()
    rows = [line.split("|") for line in listed if line.count("|") == 2]
    asked = resources.partitions
    rows = [row for row in rows if (row[0].rstrip("*") in asked if asked else "*" in row[0])]
    # A site that does not count memory leaves each node at 1 MB.
    megabytes = max((int(row[1].rstrip("+")) for row in rows), default=0)
    gpu = requested_gpu(resources)
    cards = [gpu_memory(name) for row in rows for name in re.findall(r"gpu:[^,]*", row[2])]
    if gpu is None and cards and all(cards):
        gpu = max(filter(None, cards))
    default = _default_memory(resources, rows[0][0].rstrip("*")) if rows else None
    return Hardware(megabytes * 2**20 if megabytes > 1 else None, gpu, default)


def requested_gpu(resources: Resources) -> float | None:
    """The memory of the type of GPU that a job names."""
    options = (str(value) for name, value in resources.additional_parameters.items() if "gpu" in name)
    return gpu_memory(" ".join([resources.gres or "", resources.constraint or "", *options]))


def gpu_memory(text: str) -> float | None:
    """Of the largest GPU that a text names, such as gpu:a100:4 or gpu:a100_40gb."""
    stated = [int(size) for size in re.findall(r"(?<!\d)(\d{2,3})gb?\b", text.lower().replace("_", " "))]
    known = [_GPU_MEMORY[word] for word in re.findall(r"[a-z0-9]+", text.lower()) if word in _GPU_MEMORY]
    return max(stated or known) * GIB if stated or known else None


def _default_memory(resources: Resources, partition: str) -> float | None:
    counts = {"CPU": resources.cpus, "GPU": resources.gpus, "Node": 1}
    for asked in (("partition", partition), ("config",)):
        defaults = re.findall(r"DefMemPer(CPU|GPU|Node)\s*=\s*(\d+)", slurm.call("scontrol", "show", *asked))
        if given := max((counts[unit] * int(megabytes) for unit, megabytes in defaults), default=0):
            return given * 2**20
    return None
