"""Starts and watches the ranks of one supervisor: all of a local run's, or the one of a Slurm task."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from rlx.config.secrets import HIDDEN, hide
from rlx.errors import RlxError
from rlx.plan import Stage
from rlx.runs.launch import Launch
from rlx.stages.protocol import INTERRUPTED, MARK

# Slurm sends these to every process of a job. A graded program that died of one would earn a false zero,
# so ranks and all their children ignore them, and only the supervisor decides what they mean.
WARNINGS = (signal.SIGTERM, signal.SIGUSR2)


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


class Rank:
    def __init__(
        self, launch: Launch, unit: str | None, place: Placement, index: int, log: IO[bytes]
    ) -> None:
        self.number, local = place.ranks[index]
        self.log = log
        self._said: dict[str, Any] = {}
        cfg = launch.cfg.launcher
        command = [*cfg.container, cfg.python or sys.executable, "-P", "-u", "-m", "rlx.stages.worker"]
        command += [str(launch.run.path), str(launch.number), *([unit] if unit else [])]
        handlers = [signal.signal(number, signal.SIG_IGN) for number in WARNINGS]
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(launch, place, self.number, local),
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
            if line.startswith(MARK.encode()):
                self._said |= json.loads(line[len(MARK) :])
            else:
                self.log.write(line)
                self.log.flush()

    @property
    def stage(self) -> Stage | None:
        return Stage(self._said["stage"], self._said["epoch"]) if "stage" in self._said else None

    @property
    def lost_peer(self) -> bool:
        return bool(self._said.get("lost_peer"))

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
        if "cause" in self._said:
            return hide(self._said["cause"])
        if status == -signal.SIGKILL:
            return f"Rank {self.number} was killed by SIGKILL, which often means that memory ran out."
        how = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        return f"Rank {self.number} {how}, without saying why."

    def kill(self) -> None:
        """End the rank and whatever it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.close()


def _environment(launch: Launch, place: Placement, rank: int, local: int) -> dict[str, str]:
    code = str(launch.path / "code")
    env = {"OMP_NUM_THREADS": str(place.threads), "TOKENIZERS_PARALLELISM": "false"}
    if place.nodes == 1:
        env["GLOO_SOCKET_IFNAME"] = "lo"
    # Hidden values were never saved. They are inherited from whoever launched the run.
    env |= os.environ | {
        name: value for name, value in launch.cfg.launcher.env.items() if HIDDEN not in value
    }
    env |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [code, env.get("PYTHONPATH")])),
        "RANK": str(rank),
        "LOCAL_RANK": str(local),
        "WORLD_SIZE": str(place.world_size),
        "LOCAL_WORLD_SIZE": str(place.world_size // place.nodes),
        "MASTER_ADDR": place.master[0],
        "MASTER_PORT": str(place.master[1]),
        "RLX_CPUS": str(place.cpus),
        "RLX_GPUS": "1" if place.gpus else "",
    }
    if not place.gpus and "CUDA_VISIBLE_DEVICES" not in launch.cfg.launcher.env:
        env["CUDA_VISIBLE_DEVICES"] = ""
    return env
