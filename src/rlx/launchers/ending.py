"""Ends a launch, however that comes about, and tells whether one is still active."""

import logging
import os
import time
from contextlib import suppress

from rlx.errors import RlxError
from rlx.launchers import slurm
from rlx.runs.checkpoints import prune
from rlx.runs.evaluations import write_scores
from rlx.runs.final import publish_final
from rlx.runs.launch import Launch, Outcome
from rlx.runs.owner import Owner
from rlx.runs.publish import AlreadyPublished
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

HEARTBEAT_S = 10
_SILENCE_S = 120


def complete(launch: Launch, tracker: Tracker | None = None) -> Outcome:
    """Call when nothing is pending."""
    try:
        with suppress(AlreadyPublished):
            publish_final(launch.run, launch.cfg, launch.graph)
        write_scores(launch)
        prune(launch.run, launch.cfg, launch.graph)
    except (RlxError, OSError) as error:
        return conclude(launch, Outcome("failed", f"final/ could not be written. {error}"), tracker)
    return conclude(launch, Outcome("completed"), tracker)


def conclude(launch: Launch, outcome: Outcome, tracker: Tracker | None = None) -> Outcome:
    """Record the outcome, tell MLflow and empty the queue. Returns the outcome that was recorded first."""
    # The monitor goes last: if this process is killed first, the monitor finishes the work.
    stop(launch, outcome)
    (tracker or Tracker(launch)).flush()
    _cancel_jobs(launch, monitors=True)
    with suppress(OSError):
        launch.closed.touch()
    return launch.outcome() or outcome


def stop(launch: Launch, outcome: Outcome) -> None:
    """Record the outcome and cancel the work. The monitor stays, and concludes unless the caller does."""
    decide(launch, outcome)
    _cancel_jobs(launch, monitors=False)


def decide(launch: Launch, outcome: Outcome) -> None:
    """Record the outcome if the disk allows. Either way, the jobs must still be stopped."""
    try:
        launch.decide(outcome)
    except RlxError as error:
        log.error("%s", error)


def _uses_queue(launch: Launch) -> bool:
    """The jobs of a launch that came along with a copied folder are the original's."""
    return launch.launcher != "local" and not launch.inherited


def _cancel_jobs(launch: Launch, monitors: bool) -> None:
    if not _uses_queue(launch):
        return
    me = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    try:
        with slurm.using(launch.cfg.launcher.cluster):
            jobs = [job for job in slurm.queue(launch.token) if job.id.partition("_")[0] != me]
            slurm.cancel(job.id for job in jobs if monitors or not job.name.startswith("monitor"))
    except slurm.SlurmError as error:
        # They see the outcome when they start, and leave at once.
        log.warning("Cannot cancel the other jobs from here: %s", error)


def clear_queue(launch: Launch, patience: float = 120) -> None:
    """Cancel the launch's jobs and wait until they have gone."""
    if not _uses_queue(launch):
        return
    deadline = time.monotonic() + patience
    with slurm.using(launch.cfg.launcher.cluster):
        while jobs := slurm.queue(launch.token):
            if time.monotonic() > deadline:
                raise RlxError(
                    f"Job {jobs[0].id} of {launch.run.path} is still {jobs[0].state}. Try again later."
                )
            slurm.cancel(job.id for job in jobs)
            time.sleep(0.5)


def jobs_of(launch: Launch) -> list[slurm.QueuedJob]:
    if launch.closed.exists() or not _uses_queue(launch):
        return []
    with slurm.using(launch.cfg.launcher.cluster):
        # By the launch's owner, so that a colleague sees the same status.
        return slurm.queue(launch.token, user=launch.record["user"])


def is_active(launch: Launch, jobs: list[slurm.QueuedJob] | None = None) -> bool:
    if launch.closed.exists():
        return False
    # Read before the queue, so that a submission which ends in between is seen in one or the other.
    handed_over = launch.submitted.exists()
    return bool(jobs_of(launch) if jobs is None else jobs) or (not handed_over and _owner_alive(launch))


def _owner_alive(launch: Launch) -> bool:
    if launch.inherited:
        return False
    alive = Owner(**launch.record["owner"]).alive()
    if alive is not None:
        return alive
    if job := launch.record["inside_job"]:
        if job == os.environ.get("SLURM_JOB_ID"):
            # The user's own job, started again on another node.
            if int(os.environ.get("SLURM_RESTART_COUNT", 0)) > launch.record["restarts"]:
                return False
        elif slurm.available() and slurm.ending(job) not in (None, "RUNNING", "COMPLETING", "SUSPENDED"):
            return False
    return time.time() - (launch.path / "heartbeat").stat().st_mtime < _SILENCE_S


def cancel(launch: Launch) -> None:
    """Stop the run, and return once nothing of it is left."""
    outcome = Outcome("cancelled", "by rlx cancel")
    decide(launch, outcome)
    # A local supervisor, or a command that is still submitting, sees the outcome and stops.
    deadline = time.monotonic() + _SILENCE_S
    while not (launch.closed.exists() or launch.submitted.exists()) and _owner_alive(launch):
        if time.monotonic() > deadline:
            owner = Owner(**launch.record["owner"])
            raise RlxError(f"Process {owner.pid} on {owner.host} has the run and does not answer. Kill it.")
        time.sleep(0.2)
    clear_queue(launch)
    if not launch.closed.exists():
        conclude(launch, outcome)
