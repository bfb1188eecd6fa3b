"""Tells ranks that hang from ranks that are slow.

A rank is alive while it runs Python code, computes, or reads or writes, itself or through its children. One
that does none of these may only be waiting for a peer. So it is a hang only when all ranks of a lane stand
still together. Their supervisors, which may be on other nodes, tell each other so through files.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlx.config.schema import Config
from rlx.launchers.ranks import Rank
from rlx.runs.launch import Launch
from rlx.runs.manifest import read_json
from rlx.runs.publish import write_json
from rlx.stages.heartbeat import SHOW_STACK, beat_interval_s
from rlx.tree import grouped

# More than the background threads of an idle rank use: cores, and bytes a second.
_IDLE_CPU = 0.05
_IDLE_IO = 10_000
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def patience_s(cfg: Config) -> float | None:
    """A wait that has a deadline of its own is never cut short."""
    if cfg.launcher.hang_timeout_min is None:
        return None
    waits = [reward.deadline for reward in (cfg.reward, *cfg.rewards.values())]
    waits += [cfg.judge.timeout_s] if cfg.judge.url else []
    return max(60 * cfg.launcher.hang_timeout_min, 2 * max(waits))


@dataclass
class _Activity:
    """What one rank had done when it was last looked at."""

    rank: Rank
    beats: int = 0
    cpu_s: float = 0
    io_bytes: int = 0
    still_s: float = 0

    def look(self, elapsed_s: float) -> None:
        said, cpu_s, io_bytes, on_disk = self.rank.said, 0.0, 0, False
        for process in _family(self.rank.process.pid):
            with suppress(psutil.Error), process.oneshot():
                # A process that waits for a GPU keeps a core busy, even if the GPU never answers.
                spins = said.get("on_gpu") and _is_worker(process)
                cpu_s += 0 if spins else sum(process.cpu_times()[:4])
                on_disk |= process.status() == psutil.STATUS_DISK_SLEEP
                io = process.io_counters()
                io_bytes += io.read_chars + io.write_chars
        # The rank's own reports of its stack are among its writes.
        allowance = _IDLE_IO * elapsed_s + 10 * len(self.rank.stack)
        alive = (
            on_disk
            or said.get("beats", 0) != self.beats
            or abs(cpu_s - self.cpu_s) > _IDLE_CPU * elapsed_s
            or abs(io_bytes - self.io_bytes) > allowance
        )
        self.beats, self.cpu_s, self.io_bytes = said.get("beats", 0), cpu_s, io_bytes
        self.still_s = 0 if alive else self.still_s + elapsed_s

    def ask_for_stack(self) -> None:
        for process in _family(self.rank.process.pid):
            with suppress(psutil.Error):
                if _is_worker(process):
                    process.send_signal(SHOW_STACK)


def _is_worker(process: psutil.Process) -> bool:
    return "rlx.stages.worker" in process.cmdline()


def _family(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


class HangDetector:
    def __init__(
        self, launch: Launch, job_id: str | None, ranks: Sequence[Rank], world_size: int, lanes: bool
    ) -> None:
        cfg = launch.cfg
        self._patience_s, self._interval_s = patience_s(cfg), 2 * beat_interval_s(cfg.launcher)
        self._folder = (
            launch.path / "stalls" / f"{job_id or 'local'}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        )
        trainers = world_size - (cfg.sampler_ranks(world_size) if lanes else 0)
        self._lanes = (range(trainers), range(trainers, world_size))
        self._ranks = [_Activity(rank) for rank in ranks]
        self._stalled: set[int] = set()
        self._looked = time.monotonic()

    def check(self) -> tuple[Rank, str] | None:
        """If ranks hang: one of them, whose log now holds the stacks of all, and the cause."""
        elapsed_s = time.monotonic() - self._looked
        if self._patience_s is None or elapsed_s < self._interval_s:
            return None
        self._looked += elapsed_s
        for each in self._ranks:
            rank = each.rank
            # Time in which the whole job was suspended does not count.
            each.look(min(elapsed_s, self._interval_s + 2))
            if each.still_s >= self._patience_s / 2 and not rank.stack:
                each.ask_for_stack()
            if each.still_s >= self._patience_s and rank.process.poll() is None:
                write_json(self._file(rank.number), rank.stack)
                self._stalled.add(rank.number)
            elif rank.number in self._stalled:
                self._file(rank.number).unlink()
                self._stalled.remove(rank.number)
        for rank in (each.rank for each in self._ranks if each.rank.number in self._stalled):
            lane = next(lane for lane in self._lanes if rank.number in lane)
            # Once it has left its stages, it waits for nobody.
            peers = [rank.number] if rank.said.get("leaving") else lane
            with suppress(FileNotFoundError):
                return rank, self._report(rank, {number: read_json(self._file(number)) for number in peers})
        return None

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.json"

    def _report(self, rank: Rank, stacks: dict[int, str]) -> str:
        for number, stack in stacks.items():
            rank.log.write(f"The stack of rank {number}:\n{stack or 'It gave none.'}\n".encode())
        rank.log.flush()
        places = [
            f"  rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}: {place}"
            for place, numbers in grouped(list(stacks), lambda number: _place(stacks[number])).items()
        ]
        assert self._patience_s
        return "\n".join(
            [
                f"It hung: no rank made any progress for {self._patience_s / 60:.3g} minutes.",
                *places,
                "The log has each rank's whole stack. If the run was only waiting, raise "
                "launcher.hang_timeout_min and resume.",
            ]
        )


def _place(stack: str) -> str:
    """The main thread's innermost call, and the innermost of rlx's that led to it."""
    # The main thread is listed last.
    frames = _FRAME.findall(stack.rpartition("hread 0x")[2])
    ours = [frame for frame in frames if "/code/rlx/" in frame[0]]
    shown = dict.fromkeys([*frames[:1], *ours[:1]])
    places = [f"{name} ({Path(file).name}:{line})" for file, line, name in shown]
    return ", from ".join(places) or "it gave no stack, so it is frozen or has not started"
