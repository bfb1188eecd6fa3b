"""Hands the kernels that one job has compiled to the launch's later jobs.

torch's cache folders stay on each node's own disk: they rely on file locks, and Triton replaces files that
other processes are reading. What is shared is torch's portable form of them, which is published once.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlx.errors import RlxError
from rlx.runs.manifest import damage, is_published
from rlx.runs.publish import AlreadyPublished, publishing

log = logging.getLogger(__name__)

_FILE = "kernels.bin"


@contextmanager
def keeping_kernels(folder: Path, saves: bool) -> Iterator[None]:
    """torch finds an entry by its own version, the GPU and the graph, and compiles whatever has none."""
    found = is_published(folder)
    if found:
        _load(folder)
    yield
    if saves and not found and "torch._dynamo" in sys.modules:
        _save(folder)


def _load(folder: Path) -> None:
    import torch

    if problem := damage(folder, budget=float("inf")):
        log.warning("%s. The kernels are compiled anew.", problem)
    else:
        torch.compiler.load_cache_artifacts((folder / _FILE).read_bytes())


def _save(folder: Path) -> None:
    import torch

    if not (compiled := torch.compiler.save_cache_artifacts()):
        return
    try:
        with suppress(AlreadyPublished), publishing(folder) as draft:
            (draft / _FILE).write_bytes(compiled[0])
    except (RlxError, OSError) as error:
        log.warning("Later jobs will compile their kernels anew: %s", error)
