"""Timing two sides in alternating rounds."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from .workloads import Size


@dataclass(frozen=True)
class Bench:
    size: Size
    rounds: int
    # For models and runs.
    folder: Path
    # Such as dataset.path=FILE, where the hub cannot be reached.
    grpo_overrides: Sequence[str] = ()


class Cost(NamedTuple):
    seconds: float
    # The most memory in use, in all and above what was in use before.
    peak_gb: float
    working_gb: float


def clock() -> float:
    """Seconds. On a CPU they leave out the time for which other programs kept this thread waiting."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.perf_counter() - int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9


def cost_of(work: Callable[[], object]) -> Cost:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), clock()
        work()
        seconds, peak = clock() - start, torch.cuda.max_memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        # Resets the resident peak.
        Path("/proc/self/clear_refs").write_text("5")
        before, start = _resident_peak(), clock()
        work()
        seconds, peak = clock() - start, _resident_peak()
    return Cost(seconds, peak / 1e9, (peak - before) / 1e9)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc maps each large tensor afresh. On a CPU that costs a growing cache more than its copies do."""
    trim_threshold, most_mappings, mallopt = -1, -4, ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(most_mappings, 0)
    yield
    mallopt(most_mappings, 2**16)


def _resident_peak() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def alternate(rounds: int, *sides: Callable[[], object]) -> list[list[Cost]]:
    """Each side's costs. Every other round takes the sides in reverse."""
    costs: list[list[Cost]] = [[] for _ in sides]
    for number in range(rounds):
        for side, found in list(zip(sides, costs, strict=True))[:: -1 if number % 2 else 1]:
            found.append(cost_of(side))
    return costs


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def with_spread(values: Sequence[float], unit: str = "x") -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f}-{max(values):.2f})"


def speed_up(theirs: Sequence[Cost], ours: Sequence[Cost], scale: float = 1) -> str:
    """`scale` is how many times more work rlx was given."""
    ratios = [scale * slow.seconds / fast.seconds for slow, fast in zip(theirs, ours, strict=True)]
    return (
        f"{with_spread(ratios)}: {median(ours).seconds:.2f} s against {scale * median(theirs).seconds:.2f} s"
    )


def require_close(what: str, error: float, limit: float) -> None:
    if not error <= limit:
        raise AssertionError(f"The two sides differ in {what} by {error:.3g}, which is above {limit}.")
