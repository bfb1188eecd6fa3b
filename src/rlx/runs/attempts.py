"""Counts a job's restarts. Only futile ones are bounded, so a long run may meet many time limits."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from rlx.errors import RlxError
from rlx.runs.launch import EVERYTHING, Launch
from rlx.runs.manifest import read_json, read_record
from rlx.runs.publish import write_json


@dataclass
class Attempt:
    """The latest start of one unit's job, or of an allocation."""

    job_id: str
    # The next outputs to be made, and their saved parts.
    progress: list[str] = field(default_factory=list)
    # Starts in a row that found the same progress.
    futile: int = 0
    # What stopped it, if that was no failure of its own.
    interruption: str | None = None


def _file(launch: Launch, work: str) -> Path:
    return launch.path / "attempts" / f"{work.replace('/', '-')}.json"


def last_attempt(launch: Launch, work: str) -> Attempt | None:
    return read_record(file, Attempt) if (file := _file(launch, work)).exists() else None


def forget_attempts(launch: Launch, work: str) -> None:
    """Once the work is published and its job has ended, since quotas count files."""
    _file(launch, work).unlink(missing_ok=True)


def count_attempt(launch: Launch, work: str, job_id: str) -> None:
    run = launch.run
    units = launch.pending()[: launch.cfg.rollout.shards] if work == EVERYTHING else [launch.graph.unit(work)]
    progress = [f"{unit.path} {[part.name for part in run.saved_parts(unit)]}" for unit in units]
    before = last_attempt(launch, work)
    futile = before.futile + 1 if before and before.progress == progress else 0
    write_json(_file(launch, work), asdict(Attempt(job_id, progress, futile)))
    if futile > (allowed := launch.cfg.launcher.max_num_timeout):
        last = f", the last time by {before.interruption}" if before and before.interruption else ""
        raise RlxError(
            f"The job was interrupted {futile} times in a row without progress{last}. That is more restarts "
            f"than launcher.max_num_timeout={allowed}. If it needs more time, raise timeout_min and resume."
        )


def note_interruption(launch: Launch, work: str, reason: str) -> None:
    """For the monitor, in case the job ends before it can requeue itself."""
    write_json(file := _file(launch, work), read_json(file) | {"interruption": reason})
