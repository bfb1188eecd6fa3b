"""Calls many environments at once, each in a process of its own and under a deadline."""

import resource
import selectors
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, Self

from rlx import plugins
from rlx.environments.config import EnvironmentConfig
from rlx.environments.python_tool import PythonSetup
from rlx.errors import RlxError
from rlx.processes import Child, environment_without_rank
from rlx.rewards.config import SandboxConfig

_LOADING_SECONDS = 600
EnvironmentMethod = Literal["reset", "step", "close"]


class EnvironmentFailure(Exception):
    """It raised, or returned something that makes no sense. Its episode is over."""


class EnvironmentLost(EnvironmentFailure):
    """It hung or died, so nothing is left to close."""


class _Process(NamedTuple):
    number: int
    link: Connection


@dataclass(frozen=True)
class _OpenCall:
    method: EnvironmentMethod
    deadline: float


class EnvironmentPool:
    """Processes start when first needed, and serve later episodes until the pool is closed.

    The `python` tool's programs run under `sandbox`, and cannot see `hidden`.
    """

    def __init__(
        self,
        cfg: EnvironmentConfig,
        sources: plugins.Sources,
        sandbox: SandboxConfig | None = None,
        hidden: Sequence[Path] = (),
    ) -> None:
        self._cfg, self._sources = cfg, dict(sources)
        self._sandbox, self._hidden = sandbox or SandboxConfig(), list(hidden)
        self._scratch: TemporaryDirectory[str] | None = None
        self._host: Child | None = None
        self._numbers = count()
        self._idle: list[_Process] = []
        # By episode. Calls are in the order of their deadlines.
        self._playing: dict[int, _Process] = {}
        self._calls: dict[int, _OpenCall] = {}
        self._replies = selectors.DefaultSelector()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._host:
            self._host.kill()
        if self._scratch:
            self._scratch.cleanup()
        self._replies.close()
        for process in (*self._idle, *self._playing.values()):
            process.link.close()

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def call(self, episode: int, method: EnvironmentMethod, *arguments: Any) -> None:
        """Returns at once. An episode starts with `reset`, and ends with `close` or by being lost."""
        if method == "reset":
            self._playing[episode] = self._idle.pop() if self._idle else self._fork()
        link = self._playing[episode].link
        # A process that has died is noticed when we read from it.
        with suppress(ConnectionError):
            link.send((method, arguments))
        self._calls[episode] = _OpenCall(method, time.monotonic() + self._cfg.deadline)
        self._replies.register(link, selectors.EVENT_READ, episode)

    def results(self, wait_s: float) -> dict[int, Any]:
        """Of the calls that have ended, by episode: what each returned, or an EnvironmentFailure."""
        # Read before the replies, so that our own delay never makes one late.
        now = time.monotonic()
        found = {key.data: self._receive(key.data) for key, _ in self._replies.select(wait_s)}
        for episode in [episode for episode, call in self._calls.items() if call.deadline < now]:
            method = self._end_call(episode)
            self._kill(episode)
            found[episode] = EnvironmentLost(
                f"{method}() took longer than environment.deadline={self._cfg.deadline:g} seconds"
            )
        return found

    def _receive(self, episode: int) -> Any:
        method = self._end_call(episode)
        try:
            result, error = self._playing[episode].link.recv()
        except (EOFError, ConnectionError):
            status = self._kill(episode)
            how = f"exited with status {status}" if status >= 0 else f"died: {signal.strsignal(-status)}"
            return EnvironmentLost(f"its process {how}, during {method}()")
        if method == "close":
            self._idle.append(self._playing.pop(episode))
        return EnvironmentFailure(error) if error else result

    def _end_call(self, episode: int) -> EnvironmentMethod:
        self._replies.unregister(self._playing[episode].link)
        return self._calls.pop(episode).method

    def _fork(self) -> _Process:
        host = self._host or self._start_host()
        near, far = Pipe()
        process = _Process(next(self._numbers), near)
        host.send(fork=process.number)
        with far, suppress(ConnectionError):
            send_handle(host.link, far.fileno(), host.process.pid)
        return process

    def _kill(self, episode: int) -> int:
        """Returns the exit status of its process."""
        assert self._host
        process = self._playing.pop(episode)
        self._host.send(kill=process.number)
        status = self._from_host()["status"]
        process.link.close()
        return int(status)

    def _start_host(self) -> Child:
        # Each episode in flight takes a descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # With a fixed hash seed, a set's order is the same in every job.
        variables = environment_without_rank() | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        command = [sys.executable, "-Pu", "-m", "rlx.environments.host"]
        self._host = Child("The environment's process", command, variables)
        python = None
        if "python" in self._cfg.tools:
            self._scratch = TemporaryDirectory(prefix="rlx-tool-", ignore_cleanup_errors=True)
            python = PythonSetup(self._sandbox, Path(self._scratch.name), self._hidden)
        self._host.send(cfg=self._cfg, sources=self._sources, python=python)
        if refusal := self._from_host().get("refusal"):
            raise RlxError(refusal)
        return self._host

    def _from_host(self) -> dict[str, Any]:
        assert self._host
        if (message := self._host.receive(_LOADING_SECONDS)) is None:
            raise RlxError(f"The environment's code gave no sign of life for {_LOADING_SECONDS} seconds.")
        return message
