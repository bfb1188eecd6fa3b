"""Asks Slurm about jobs, and ends them. Needs no accounting database."""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlx.config.launcher import Resources
from rlx.launchers.commands import RETRY_DELAYS_S as RETRY_DELAYS_S
from rlx.launchers.commands import SlurmError, call, seconds, site_settings
from rlx.launchers.commands import is_busy as is_busy
from rlx.launchers.commands import using as using
from rlx.launchers.policy import Policy

log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class Limits:
    array_size: int
    # How many more jobs this user may queue.
    room: int


def limits(requests: Sequence[Resources] = ()) -> Limits:
    """What binds jobs that ask for these resources: the limits of other accounts and QOS do not."""
    requests = requests or [Resources()]
    with using(requests[0].cluster):
        settings = site_settings()
        sizes = [settings["MaxArraySize"], *re.findall(r"max_array_tasks=(\d+)", str(settings))]
        mine = ("--all", "--array", "--noheader", "--user", str(os.getuid()))
        jobs = [line.split("|") for line in call("squeue", *mine, "--format=%a|%q|%P").splitlines()]
        # Ended jobs count towards MaxJobCount until Slurm forgets them.
        room = int(settings["MaxJobCount"]) // 2 - len(jobs)
        policy = Policy.read(settings)
    for resources in requests:
        for partition in policy.partitions_for(resources):
            for limit in policy.limits(resources, partition):
                if limit.resource == "queued":
                    room = min(room, limit.amount - sum(limit.source.counts(*job) for job in jobs))
    return Limits(max(1, min(map(int, sizes))), room)
