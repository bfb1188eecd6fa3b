"""The small job that follows each window: it submits the next, or records how the run ended."""

import logging
import os
import sys
import time
from collections.abc import Mapping

from submitit.core.utils import JobPaths

from rlx.errors import RlxError
from rlx.launchers import slurm
from rlx.launchers.ending import complete, conclude
from rlx.launchers.job import job_process
from rlx.launchers.window import extend, window_of
from rlx.plan import Stage, Unit
from rlx.runs.attempts import count_attempt, forget_attempts, last_attempt
from rlx.runs.directory import Run
from rlx.runs.launch import EVERYTHING, Launch, Outcome
from rlx.runs.manifest import MANIFEST, is_published
from rlx.runs.publish import appears
from rlx.runs.stopping import stop_if_stalled
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

# Ends that are no fault of the job's.
_INTERRUPTIONS = ("TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
# The queue is full, or a job has ended and been forgotten since it was seen there, which Slurm 23.02 refuses.
_PASSING_REFUSALS = ("MaxSubmit", "job submit limit", "Job dependency problem")
_RETRY_DELAYS_S = (10, 30, 60, 120, 240, 480)


def run_monitor(run: str, number: int, window: int) -> None:
    with job_process():
        _monitor(Launch(Run.open(run), number), window)


def _monitor(launch: Launch, window: int) -> None:
    appears(launch.window_file(window), launch.cfg.launcher.filesystem_wait_s)
    try:
        outcome = launch.outcome() or _follow(launch, window)
    except slurm.SlurmError as error:
        if _may_pass(error) and _requeue_myself(launch):
            sys.exit(1)
        cause = (
            f"The next jobs could not be submitted from a compute node. {error}\n"
            "Nothing is lost. `rlx resume` on a login node goes on, and launcher.wait=true does that itself. "
            "launcher=allocation needs no further submission."
        )
        outcome = Outcome("failed", cause, log=launch.log(os.environ["SLURM_JOB_ID"]), needs_login_node=True)
    except RlxError as error:
        outcome = Outcome("failed", str(error), log=launch.log(os.environ["SLURM_JOB_ID"]))
    if outcome is None:
        Tracker(launch).flush(patience=60)
    else:
        log.info(
            "The run %s", complete(launch) if outcome.state == "completed" else conclude(launch, outcome)
        )


def _follow(launch: Launch, window: int) -> Outcome | None:
    """Returns the run's end, or None once more work is queued."""
    delays = iter(_RETRY_DELAYS_S)
    jobs = launch.windows()[-1] if launch.window_file(window).exists() else {}
    while launch.pending():
        queue = _queue(launch)
        if any((window_of(job) or 0) > window for job in queue):
            # This window's work was done before its monitor was requeued, or replaced by the spare.
            return None
        others = [job for job in queue if window_of(job) != window]
        spares = [job.id for job in queue if job not in others]
        # Jobs that an interrupted or refused submission left unrecorded.
        slurm.cancel(job.id for job in others if job.id not in jobs.values())
        live = {job.id for job in others}
        lost = _lost(launch, {path: job_id for path, job_id in jobs.items() if job_id not in live})
        for unit, work in lost:
            if failure := _failure(launch, unit, work, jobs):
                return failure
        # What is still queued may depend on lost jobs, so it is submitted again with them.
        while lost and (others := _other_jobs(launch, window)):
            slurm.cancel(job.id for job in others)
            time.sleep(1)
        _tidy(launch, {path: job_id for path, job_id in jobs.items() if job_id not in live})
        jobs = {path: job_id for path, job_id in jobs.items() if job_id in live and not lost}
        if not (pending := launch.pending()):
            break
        # After `pending` was read, so that an evaluation which ends just now is in one or the other.
        if stop_if_stalled(launch.run, launch.cfg, launch.graph):
            continue
        try:
            log.info("Submitted %s.", extend(launch, pending, jobs, spares))
            return None
        except slurm.SlurmError as error:
            if not _may_pass(error) or (delay := next(delays, None)) is None:
                raise
            log.warning("Trying again in %d s. %s", delay, error)
            slurm.cancel(job.id for job in _other_jobs(launch, window) if job.id not in jobs.values())
            time.sleep(delay)
    return Outcome("completed")


def _may_pass(error: slurm.SlurmError) -> bool:
    return slurm.is_busy(str(error)) or any(words in str(error) for words in _PASSING_REFUSALS)


def _requeue_myself(launch: Launch) -> bool:
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= launch.cfg.launcher.max_num_timeout:
        return False
    try:
        slurm.call("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
    except slurm.SlurmError as error:
        log.warning("%s", error)
        return False
    return True


def _queue(launch: Launch) -> list[slurm.QueuedJob]:
    return [job for job in slurm.queue(launch.token) if job.id != os.environ["SLURM_JOB_ID"]]


def _other_jobs(launch: Launch, window: int) -> list[slurm.QueuedJob]:
    """All but this monitor and its spare."""
    return [job for job in _queue(launch) if window_of(job) != window]


def _tidy(launch: Launch, ended: Mapping[str, str]) -> None:
    """Quotas count files, and a job that has ended needs these no more."""
    for work, job_id in ended.items():
        JobPaths(launch.path / "logs", job_id).submitted_pickle.unlink(missing_ok=True)
        if work != EVERYTHING and is_published(launch.run.path / work):
            forget_attempts(launch, work)


def _lost(launch: Launch, ended: dict[str, str]) -> list[tuple[Unit, str]]:
    """The units whose jobs ended without publishing, leaving out those that Slurm cancelled as dependants."""
    pending = launch.pending()
    if EVERYTHING in ended:
        return [(unit, EVERYTHING) for unit in pending[:1]]
    lost: list[tuple[Unit, str]] = []
    unfinished: set[Stage] = set()
    for unit in pending:
        if unit.path in ended and unfinished.isdisjoint(unit.stage.needs):
            # A job that succeeded has published, even if this node cannot see that yet.
            succeeded = slurm.ending(ended[unit.path]) in ("COMPLETED", None)
            if appears(launch.run.output(unit) / MANIFEST, launch.cfg.launcher.filesystem_wait_s * succeeded):
                continue
            lost.append((unit, unit.path))
        unfinished.add(unit.stage)
    return lost


def _failure(launch: Launch, unit: Unit, work: str, jobs: dict[str, str]) -> Outcome | None:
    """None if the job was only interrupted, so that it should be submitted again."""
    job_id = jobs[work]
    ending, attempt = slurm.ending(job_id), last_attempt(launch, work)
    started = attempt is not None and attempt.job_id == job_id
    if _interrupted(launch, work, job_id):
        log.warning("Job %s was interrupted (%s).", job_id, ending)
        if not started:
            count_attempt(launch, work, job_id)
        return None
    # A parent that ends badly after publishing still takes its dependants with it. It is not submitted
    # again, so this cannot go round in a circle.
    parents = [source.path for stage in unit.stage.needs for source in stage.units if source.path in jobs]
    for path in [] if started else parents:
        if (how := slurm.ending(jobs[path])) != "COMPLETED":
            log.warning("Job %s ended badly (%s) after it had published %s.", jobs[path], how, path)
            return None
    said = f"Slurm reports {ending}" if ending else "Slurm no longer knows it"
    cause = f"Job {job_id} ended without a result or a last word. {said}."
    return Outcome.failure(cause, unit.stage, launch.log(job_id))


def _interrupted(launch: Launch, work: str, job_id: str) -> bool:
    ending, attempt = slurm.ending(job_id), last_attempt(launch, work)
    warned = bool(attempt and attempt.job_id == job_id and attempt.interruption)
    return ending in _INTERRUPTIONS or (warned and ending not in ("CANCELLED", "COMPLETED"))
