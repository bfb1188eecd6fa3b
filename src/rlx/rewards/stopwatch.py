"""Time limits that a busy machine does not tighten."""

import os
import time
from pathlib import Path
from typing import NamedTuple

TICK = 0.05
# However starved a process is, it is charged at least this share of the wall time, so every limit is reached.
LEAST_SHARE = 1 / 30

_CLOCK_TICKS = os.sysconf("SC_CLK_TCK")


class Thread(NamedTuple):
    state: str
    cpu_seconds: float


class Stopwatch:
    """Counts the time that some processes spend computing or asleep, but not waiting for a CPU or a disk.

    Call `update` at least every TICK. The first tick is free, so quick work never reads /proc.
    """

    def __init__(self, *pids: int) -> None:
        self.seconds = 0.0
        self.most_threads = 0
        self._pids = pids
        self._cpu_seconds: float | None = None
        self._updated = time.monotonic()

    def update(self) -> bool:
        """Whether a tick had passed."""
        now = time.monotonic()
        wall = now - self._updated
        if wall < TICK:
            return False
        processes = [_threads(pid) for pid in self._pids]
        cpu = sum(_stat(f"/proc/{pid}/stat").cpu_seconds for pid in self._pids)
        if self._cpu_seconds is not None:
            computed = min(max(cpu - self._cpu_seconds, 0), wall)
            busy = any(thread.state in "RD" for threads in processes for thread in threads)
            # A long gap means that we were starved or suspended ourselves, and saw nothing of it.
            seen = min(wall, 2 * TICK)
            self.seconds += max(computed, seen * LEAST_SHARE if busy else seen)
        self.most_threads = max(self.most_threads, *map(len, processes))
        self._cpu_seconds, self._updated = cpu, now
        return True


def has_ended(pid: int) -> bool:
    return _stat(f"/proc/{pid}/stat").state in "ZX"


def _threads(pid: int) -> list[Thread]:
    try:
        return [_stat(thread / "stat") for thread in Path(f"/proc/{pid}/task").iterdir()]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _stat(path: str | Path) -> Thread:
    try:
        # The command's name comes before these fields, in brackets, and may hold anything.
        fields = Path(path).read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return Thread("X", 0.0)
    return Thread(fields[0].decode(), (int(fields[11]) + int(fields[12])) / _CLOCK_TICKS)
