"""Starts and watches the ranks of one supervisor: all of a local run's, or the one of a Slurm task."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rlx.config.launcher import LauncherConfig
from rlx.config.secrets import HIDDEN, hide
from rlx.errors import RlxError
from rlx.plan import Stage
from rlx.runs.launch import Launch
from rlx.stages.protocol import INTERRUPTED, MARK

# Slurm sends these to every process of a job. A graded program that died of one would earn a false zero,
# so ranks and all their children ignore them, and only the supervisor decides what they mean.
WARNINGS = (signal.SIGTERM, signal.SIGUSR2)
# What faulthandler writes.
_STACK_LINE = re.compile(rb'(Current t|T)hread 0x|  (File "|<|\.\.\.)|$')


@dataclass(frozen=True)
class Placement:
    """Where a supervisor's ranks stand among all the ranks."""

    # (rank, local rank) of each.
    ranks: Sequence[tuple[int, int]]
    world_size: int
    nodes: int
    # Where rank 0 listens.
    master: tuple[str, int]
    # For each rank.
    cpus: int
    threads: int
    gpus: bool
    # For gloo, where it would not find the right one.
    interface: str | None = None


class Rank:
    def __init__(
        self, launch: Launch, unit: str | None, place: Placement, index: int, log: IO[bytes]
    ) -> None:
        self.number, _ = place.ranks[index]
        self.log = log
        self.said: dict[str, Any] = {}
        self._dump: list[bytes] = []
        self._last_dump: list[bytes] = []
        cfg = launch.cfg.launcher
        arguments = (str(launch.run.path), str(launch.number), *([unit] if unit else []))
        command = rank_command(cfg, "rlx.stages.worker", *arguments)
        handlers = [signal.signal(number, signal.SIG_IGN) for number in WARNINGS]
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=rank_environment(cfg, launch.path / "code", place, index),
                start_new_session=True,
            )
        except OSError as error:
            raise RlxError(
                f"Cannot run {command[0]}: {error.strerror}. Check launcher.container and launcher.python."
            ) from error
        finally:
            for number, handler in zip(WARNINGS, handlers, strict=True):
                signal.signal(number, handler)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            # A message may arrive in the middle of a line of a stack.
            text, marked, message = line.partition(MARK.encode())
            if marked:
                before, self.said = self.said, self.said | json.loads(message)
                self._last_dump, self._dump = self._dump if self.said == before else [], []
            elif self.said and _STACK_LINE.match(text):
                self._dump.append(text)
            else:
                self.log.write(text)
                self.log.flush()

    @property
    def stack(self) -> str:
        """Of all its threads, if it was standing still when it last said."""
        return b"".join(self._dump or self._last_dump).decode(errors="replace")

    @property
    def stage(self) -> Stage | None:
        return Stage(self.said["stage"], self.said["epoch"]) if "stage" in self.said else None

    @property
    def lost_peer(self) -> bool:
        return bool(self.said.get("lost_peer"))

    def warn(self) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"!")

    def failure(self) -> str | None:
        """Why the rank failed, if it has."""
        status = self.process.poll()
        if status in (None, 0, INTERRUPTED):
            return None
        self._listener.join(2)
        if "cause" in self.said:
            return hide(self.said["cause"])
        if status == -signal.SIGKILL:
            return f"Rank {self.number} was killed by SIGKILL, which often means that memory ran out."
        if status == -signal.SIGABRT and self.said.get("on_gpu"):
            return (
                f"Rank {self.number} was aborted, as NCCL does when a peer keeps it waiting for ten minutes. "
                "The log of each rank says where it stood."
            )
        how = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        return f"Rank {self.number} {how}, without saying why."

    def kill(self) -> None:
        """End the rank and whatever it started."""
        if self.process.poll() is None and self.stack:
            # When its peers gave up on it, this is the only trace of why.
            with suppress(OSError):
                self.log.write(f"Rank {self.number} was stopped while it stood here:\n{self.stack}".encode())
                self.log.flush()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.close()


def rank_command(cfg: LauncherConfig, module: str, *arguments: str) -> list[str]:
    return [*cfg.container, cfg.python or sys.executable, "-P", "-u", "-m", module, *arguments]


def rank_environment(cfg: LauncherConfig, code: Path, place: Placement, index: int) -> dict[str, str]:
    """`code` is the folder from which the rank imports rlx."""
    rank, local = place.ranks[index]
    env = {"OMP_NUM_THREADS": str(place.threads), "TOKENIZERS_PARALLELISM": "false"}
    if interface := "lo" if place.nodes == 1 else place.interface:
        env["GLOO_SOCKET_IFNAME"] = interface
    # Hidden values were never saved. They are inherited from whoever launched the run.
    env |= os.environ | {name: value for name, value in cfg.env.items() if HIDDEN not in value}
    env |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(code), env.get("PYTHONPATH")])),
        "RANK": str(rank),
        "LOCAL_RANK": str(local),
        "WORLD_SIZE": str(place.world_size),
        "LOCAL_WORLD_SIZE": str(place.world_size // place.nodes),
        "MASTER_ADDR": place.master[0],
        "MASTER_PORT": str(place.master[1]),
        "RLX_CPUS": str(place.cpus),
        "RLX_GPUS": "1" if place.gpus else "",
    }
    if not place.gpus and "CUDA_VISIBLE_DEVICES" not in cfg.env:
        env["CUDA_VISIBLE_DEVICES"] = ""
    return env
