"""Loads the user's code once, and forks a process for each episode in flight.

So a step that hangs can be killed, one that crashes takes no other episode with it, and none holds up the
sampler. It runs as `python -m rlx.environments.host LINK`.
"""

import asyncio
import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy.random

from rlx import plugins
from rlx.environments.awaiting import event_loop, finished
from rlx.environments.checks import CheckedStep, checked_opening, checked_outcome, checked_step
from rlx.environments.config import EnvironmentConfig
from rlx.environments.factory import load_factory
from rlx.environments.step import Environment, Observation, Outcome, ToolOffer
from rlx.errors import RlxError


class HostedEnvironment:
    """One episode after another, each with a new environment."""

    def __init__(self, make: Callable[[], Environment], cfg: EnvironmentConfig) -> None:
        self._make, self._cfg = make, cfg
        self._environment: Any = None
        asyncio.set_event_loop(event_loop())

    def reset(self, row: dict[str, Any], seed: int) -> Observation | ToolOffer:
        # Many games draw from the global generators.
        random.seed(seed)
        numpy.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        self._environment = self._make()
        return checked_opening(finished(self._environment.reset(row, seed)))

    def step(self, text: str) -> CheckedStep:
        return checked_step(finished(self._environment.step(text)), self._cfg.max_observation_characters)

    def close(self) -> Outcome | None:
        environment, self._environment = self._environment, None
        return checked_outcome(finished(environment.close())) if hasattr(environment, "close") else None

    def serve(self, link: Connection) -> None:
        """A request is a method's name and arguments. A reply is a result and an error, either None."""
        reply: tuple[Any, str | None]
        while True:
            method, arguments = link.recv()
            try:
                reply = getattr(self, method)(*arguments), None
            except BaseException as error:
                reply = None, self._describe(method, error)
            link.send(reply)

    def _describe(self, method: str, error: BaseException) -> str:
        if isinstance(error, RlxError):
            return f"{method}() failed: {error}"
        where = plugins.place(error)
        if not where and (code := getattr(getattr(self._environment, method, None), "__code__", None)):
            where = f"{code.co_filename}, line {code.co_firstlineno}"
        return f"{method}() failed{f' in {where}' if where else ''}: {type(error).__name__}: {error}"


def main(link: Connection) -> None:
    start = link.recv()
    try:
        make = load_factory(start["cfg"], start["sources"], start["python"])
    except RlxError as error:
        link.send({"refusal": str(error)})
        return
    link.send({})
    pids: dict[int, int] = {}
    while True:
        match link.recv():
            case {"fork": number}:
                with Connection(recv_handle(link)) as own:
                    os.set_inheritable(own.fileno(), False)
                    if not (pid := os.fork()):
                        link.close()
                        HostedEnvironment(make, start["cfg"]).serve(own)
                pids[number] = pid
            case {"kill": number}:
                # One that has died already keeps its own status.
                os.kill(pids[number], signal.SIGKILL)
                link.send({"status": os.waitstatus_to_exitcode(os.waitpid(pids.pop(number), 0)[1])})
            case unknown:
                raise ValueError(f"The host takes no message like {unknown!r}.")


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
    # Threads that the user's code left running must not keep us here.
    os._exit(0)
