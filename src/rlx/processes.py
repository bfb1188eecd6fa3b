"""Child processes that are no part of the training job, and never outlive us."""

import fcntl
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rlx.errors import RlxError

# With these a library in the child would try to join the training job's process group.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_RANK_PREFIXES = ("MASTER_", "TORCHELASTIC_")


def environment_without_rank() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _RANK_VARIABLES and not name.startswith(_RANK_PREFIXES)
    }


def start_tethered(
    command: Sequence[str], environment: Mapping[str, str], *links: int, output: int = 2
) -> tuple[subprocess.Popen[bytes], int]:
    """A process in a group of its own that inherits the descriptors `links`, and its lifeline.

    When the lifeline closes, however we die, the kernel kills the whole group.
    """
    alarm, lifeline = os.pipe()
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            # What it prints is no result.
            stdout=output,
            stderr=output,
            pass_fds=[*links, alarm],
            start_new_session=True,
        )
        fcntl.fcntl(alarm, fcntl.F_SETOWN, -process.pid)
        fcntl.fcntl(alarm, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(alarm, fcntl.F_SETFL, os.O_ASYNC)
    except BaseException:
        os.close(lifeline)
        raise
    finally:
        os.close(alarm)
    return process, lifeline


class Child:
    """Exchanges messages with `command`, whose last argument becomes the descriptor of a Connection.

    The child reports a failure as {"error": TEXT}. That, and its death, are raised here.
    """

    # How many have come from all children, which shows that a process waiting for one is getting somewhere.
    messages = 0

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name = name
        near, far = socket.socketpair()
        with near, far:
            # Whatever socket.setdefaulttimeout says.
            near.setblocking(True)
            far.setblocking(True)
            try:
                self.process, self._lifeline = start_tethered(
                    [*command, str(far.fileno())], environment, far.fileno()
                )
            except OSError as error:
                raise RlxError(f"Cannot run {command[0]}: {error.strerror}. Check the path.") from error
            self.link = Connection(near.detach())

    def send(self, **message: Any) -> None:
        # A child that has died is noticed when we read from it.
        with suppress(ConnectionError):
            self.link.send(message)

    def receive(self, seconds: float) -> dict[str, Any] | None:
        """The next message, if one comes in time."""
        # Its own children may hold the link open after it has died.
        ended = self.process.poll() is not None
        if self.link.poll(0 if ended else seconds):
            with suppress(EOFError, OSError):
                message = self.link.recv()
                Child.messages += 1
                if "error" in message:
                    raise RlxError(f"{self._name} failed: {message['error']}")
                return message
        elif not ended:
            return None
        raise RlxError(f"{self._name} {self._ending()}. Its own output is on standard error, or in the log.")

    def kill(self) -> None:
        if not self.link.closed:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.link.close()
            os.close(self._lifeline)

    def _ending(self) -> str:
        try:
            status = self.process.wait(5)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which often means that memory ran out"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
