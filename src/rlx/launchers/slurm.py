"""Asks Slurm about jobs, and ends them. Needs no accounting database."""

import getpass
import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass

from rlx.errors import RlxError

log = logging.getLogger(__name__)

_BUSY = re.compile(
    "timed out|Unable to contact slurm controller|temporarily unavailable|Zero Bytes|Connection re|"
    "in standby mode|Communication connection failure|Transport endpoint"
)
RETRY_DELAYS_S = (1, 2, 4, 8, 15, 30, 60)


class SlurmError(RlxError):
    pass


@dataclass(frozen=True)
class QueuedJob:
    # JOB, or JOB_INDEX for a task of an array.
    id: str
    state: str
    reason: str
    name: str

    @property
    def token(self) -> str:
        return self.name.rpartition(":")[2]


def available() -> bool:
    return shutil.which("sbatch") is not None


def inside_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def is_busy(message: str) -> bool:
    return bool(_BUSY.search(message))


def call(*command: str) -> str:
    """Run a Slurm command, retrying while the controller is busy."""
    # These would filter or reformat the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    for delay in (*RETRY_DELAYS_S, None):
        try:
            done = subprocess.run(command, capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise SlurmError(f"{command[0]} cannot be run on this machine: {error.strerror}.") from error
        if done.returncode == 0:
            return done.stdout
        if delay is None or not is_busy(done.stderr):
            break
        log.warning("Slurm is busy; trying %s again in %d s.", command[0], delay)
        time.sleep(delay)
    raise SlurmError(f"{command[0]} failed: {done.stderr.strip() or done.stdout.strip()}")


def queue(token: str | None = None, user: int | None = None) -> list[QueuedJob]:
    """A user's jobs that have not ended, or those of one launch. Each task of an array is listed."""
    owner = str(os.getuid() if user is None else user)
    lines = call(
        "squeue", "--all", "--array", "--noheader", "--user", owner, "--format=%i|%T|%r|%j"
    ).splitlines()
    jobs = [QueuedJob(*line.split("|", 3)) for line in lines if line.count("|") >= 3]
    return [job for job in jobs if token in (None, job.token)]


def cancel(job_ids: Iterable[str]) -> None:
    """Cancel these jobs, each with the whole of its array."""
    # The latest first, so that ending a job cannot release a dependant.
    whole = sorted({int(job_id.partition("_")[0]) for job_id in job_ids}, reverse=True)
    if whole:
        call("scancel", "--quiet", *map(str, whole))


def ending(job_id: str) -> str | None:
    """How a job ended, such as TIMEOUT. None if Slurm has forgotten it."""
    for command in (
        ("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job_id),
        ("sacct", "--noheader", "--allocations", "--parsable2", "--format=State", "--jobs", job_id),
    ):
        try:
            if words := call(*command).split():
                return words[0]
        except SlurmError as error:
            log.debug("%s", error)
    return None


def seconds_left(job_id: str) -> int | None:
    """None without a time limit."""
    left = call("squeue", "--noheader", "--format=%L", "--jobs", job_id).strip()
    return seconds(left.partition("\n")[0])


def seconds(duration: str) -> int | None:
    """Of a time such as 1-12:00:00. None for UNLIMITED and its like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    if not match:
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


@dataclass(frozen=True)
class Limits:
    array_size: int
    # Jobs that this user may have in the queue.
    queued: int


def limits() -> Limits:
    settings = dict(re.findall(r"^(\w+)\s*= (.*)$", call("scontrol", "show", "config"), re.MULTILINE))
    sizes = [int(settings["MaxArraySize"]), *map(int, re.findall(r"max_array_tasks=(\d+)", str(settings)))]
    # Ended jobs count towards MaxJobCount until Slurm forgets them.
    counts = [int(settings["MaxJobCount"]) // 2]
    if "slurmdbd" in settings.get("AccountingStorageType", ""):
        counts += _submit_limits()
    return Limits(max(1, min(sizes)), min(counts))


def _submit_limits() -> list[int]:
    """MaxSubmitJobs of the user's associations and of their default QOS."""
    show = ("sacctmgr", "--noheader", "--parsable2", "show")
    try:
        rows = call(
            *show, "associations", f"user={getpass.getuser()}", "format=MaxSubmit,DefaultQOS"
        ).splitlines()
        found, names = zip(*(row.split("|") for row in rows), strict=True) if rows else ((), ())
        chosen = ",".join({name or "normal" for name in names or [""]})
        found += tuple(call(*show, "qos", f"name={chosen}", "format=MaxSubmitPU").split())
    except SlurmError as error:
        log.warning("Cannot read this site's limits, so launcher.max_queued alone applies: %s", error)
        return []
    return [int(count) for count in found if count.isdigit()]
