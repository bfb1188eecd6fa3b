"""Runs Slurm's commands."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rlx.errors import RlxError

log = logging.getLogger(__name__)

_BUSY = re.compile(
    "timed out|Unable to contact slurm controller|temporarily unavailable|Zero Bytes|Connection re|"
    "in standby mode|Communication connection failure|Transport endpoint"
)
RETRY_DELAYS_S = (1, 2, 4, 8, 15, 30, 60)
_cluster: ContextVar[str | None] = ContextVar("cluster", default=None)


class SlurmError(RlxError):
    pass


@contextmanager
def using(cluster: str | None) -> Iterator[None]:
    """Address commands to this cluster. None is that of this machine, whatever SLURM_CLUSTERS says."""
    before = _cluster.set(cluster)
    try:
        yield
    finally:
        _cluster.reset(before)


def is_busy(message: str) -> bool:
    return bool(_BUSY.search(message))


def call(*command: str) -> str:
    """Run a Slurm command, retrying while the controller is busy."""
    # These would redirect the question, or filter or reformat the answer.
    hidden = ("SLURM_CLUSTERS", "SQUEUE_", "SCANCEL_", "SINFO_", "SACCT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    # sacctmgr speaks to the database, which all clusters share.
    if (cluster := _cluster.get()) and command[0] != "sacctmgr":
        command = (command[0], f"--clusters={cluster}", *command[1:])
    for delay in (*RETRY_DELAYS_S, None):
        try:
            done = subprocess.run(command, capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise SlurmError(f"{command[0]} cannot be run on this machine: {error.strerror}.") from error
        if done.returncode == 0:
            return re.sub(r"(?m)^CLUSTER: .*\n", "", done.stdout)
        if delay is None or not is_busy(done.stderr):
            break
        log.warning("Slurm is busy; trying %s again in %d s.", command[0], delay)
        time.sleep(delay)
    raise SlurmError(f"{command[0]} failed: {done.stderr.strip() or done.stdout.strip()}")


def site_settings() -> dict[str, str]:
    """The values of slurm.conf, by name."""
    return dict(re.findall(r"^(\w+)\s*= (.*)$", call("scontrol", "show", "config"), re.MULTILINE))


def seconds(duration: str) -> int | None:
    """Of a time such as 1-12:00:00. None for UNLIMITED and its like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    if not match:
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest
