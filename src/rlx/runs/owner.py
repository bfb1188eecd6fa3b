"""Tells whether the process that holds a launch or a lease is still alive."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Owner:
    host: str
    # Process ids mean something only within one boot and one namespace.
    namespace: str
    pid: int
    started: str | None

    @classmethod
    def me(cls) -> "Owner":
        return cls(socket.gethostname(), _namespace(), os.getpid(), _started(os.getpid()))

    def alive(self) -> bool | None:
        """None where it cannot be seen from here."""
        if not self.namespace or (self.host, self.namespace) != (socket.gethostname(), _namespace()):
            return None
        return _started(self.pid) == self.started


def _namespace() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{boot.read_text().strip()} {Path('/proc/self/ns/pid').readlink()}" if boot.exists() else ""


def _started(pid: int) -> str | None:
    """The start time, which tells a process from a later one with the same id."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else rest[18]
