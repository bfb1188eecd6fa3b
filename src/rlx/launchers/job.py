"""What each Slurm task runs: it supervises one rank, on one unit or on the whole graph.

`python -m rlx.launchers.job RUN LAUNCH CAUSE` records that the job's script failed before it got that far.
"""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rlx.config.launcher import Resources
from rlx.config.secrets import hide
from rlx.errors import RlxError
from rlx.imports import start_quickly, without
from rlx.launchers import slurm
from rlx.launchers.ending import complete, conclude, stop
from rlx.launchers.placement import place_in_job
from rlx.launchers.ranks import WARNINGS, Placement
from rlx.launchers.sbatch import warning_lead_s
from rlx.launchers.supervisor import Unfinished, Warnings, supervise
from rlx.plan import Stage, Unit
from rlx.runs.attempts import count_attempt, note_interruption
from rlx.runs.checkpoints import rewind
from rlx.runs.directory import Run
from rlx.runs.launch import EVERYTHING, Launch, Outcome
from rlx.runs.manifest import read_manifest
from rlx.runs.publish import appears
from rlx.stages.protocol import start_logging
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

# The time that requeueing needs before Slurm ends the job.
_LAST_MOMENT_S = 5
# Where stages follow each other more quickly, importing MLflow would be much of their time.
_MLFLOW_REST_S = 60


@contextmanager
def job_process() -> Iterator[None]:
    start_quickly()
    start_logging()
    # MLflow imports them where it finds them, and logs as well without.
    with without("pandas", "scipy"):
        yield


def run_job(run: str, number: int, work: str) -> None:
    """`work` is a unit's path, or EVERYTHING."""
    # A job with a container is warned by SIGURG.
    with job_process(), Warnings(numbers=(*WARNINGS, signal.SIGURG)) as warnings:
        sys.exit(Job(Launch(Run.open(run), number), work, warnings).run())


def fail_early(run: str, number: str, cause: str) -> None:
    launch = Launch(Run.open(run), int(number))
    pending = next((unit.stage for unit in launch.pending()), None)
    remedy = "Correct launcher.setup, or end the line with `|| true` if it may fail."
    conclude(launch, Outcome.failure(f"{hide(cause)}\n{remedy}", pending, launch.log(_job_id())))


def _job_id() -> str:
    env = os.environ
    array = "SLURM_ARRAY_JOB_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if array else env["SLURM_JOB_ID"]


class Job:
    def __init__(self, launch: Launch, work: str, warnings: Warnings) -> None:
        env = os.environ
        self.launch, self.work, self.warnings = launch, work, warnings
        self.unit = None if work == EVERYTHING else launch.graph.unit(work)
        self.resources: Resources = launch.cfg.resources(self.unit.stage.job if self.unit else "allocation")
        self.id = _job_id()
        self.rank = int(env["SLURM_PROCID"])
        self.tracker = Tracker(launch)
        self.stage: Stage | None = None
        self.warned = False
        self.ends_at = time.monotonic() + 60 * (self.resources.timeout_min or 0)

    def run(self) -> int:
        """Returns the task's exit status."""
        if decided := self.launch.outcome():
            log.error("Nothing to do: the run has already %s", decided)
            return 1
        self._read_time_limit()
        try:
            if self.rank == 0:
                if not self.unit:
                    rewind(self.launch.run, self.launch.graph)
                count_attempt(self.launch, self.work, self.id)
            outcome = supervise(
                self.launch, self.work if self.unit else None, self._place(), self.id, self._tick
            )
        except Unfinished as why:
            return self._requeue(str(why) or self._warning())
        except RlxError as error:
            stage = (
                self.unit.stage if self.unit else next((unit.stage for unit in self.launch.pending()), None)
            )
            outcome = Outcome.failure(str(error), stage, self.launch.log(self.id, self.rank))
        if outcome and self.warnings.may_have_killed(self.launch) and not self.launch.outcome():
            return self._requeue(str(outcome))
        if outcome:
            return self._fail(outcome)
        if self.rank == 0:
            if not self.unit:
                return int(complete(self.launch, self.tracker).state != "completed")
            # A job that overruns its limit takes its dependants with it. The next one can tell MLflow.
            if not self.warned and self._tells_mlflow(self.unit):
                self.tracker.flush(patience=max(0, min(60, self._left() - 2 * _LAST_MOMENT_S)))
        return 0

    def _tells_mlflow(self, unit: Unit) -> bool:
        """That takes seconds, so it is left to the last shard of a few stages, and never holds a GPU.

        An epoch's training is told after the next one's grading, and the run's end by the monitor.
        """
        stage, run = unit.stage, self.launch.run
        has_news = stage.name == "prepare" or stage.scores or (stage.name == "grade" and stage.epoch > 1)
        if self.resources.gpus or not has_news or not all(map(run.published, stage.units)):
            return False
        last = max(stage.units, key=lambda shard: read_manifest(run.output(shard)).published)
        return unit == last and bool(self.launch.pending()) and self.tracker.idle_s() > _MLFLOW_REST_S

    def _fail(self, outcome: Outcome) -> int:
        log.error("The run %s", outcome)
        if self.launch.outcome() and outcome.state == "cancelled":
            return 1
        # A stage's GPUs are given back at once, and the monitor tells MLflow.
        hands_over = self.unit is not None and self.resources.gpus > 0
        if self.launch.outcome():
            # A task that exits takes its peers with it, and one of them may still be ending the run.
            patience = _LAST_MOMENT_S if hands_over else 60
            appears(self.launch.closed, patience, give_up=lambda: self.warnings.received is not None)
        elif hands_over:
            stop(self.launch, outcome)
        else:
            conclude(self.launch, outcome, self.tracker)
        return 1

    def _place(self) -> Placement:
        file = self.launch.path / "addresses" / f"{self.id}-{os.environ.get('SLURM_RESTART_COUNT', 0)}.json"
        return place_in_job(self.resources, file, give_up=self.launch.closed.exists)

    def _read_time_limit(self) -> None:
        try:
            left = slurm.seconds_left(self.id)
        except slurm.SlurmError as error:
            log.warning("Going by timeout_min, since Slurm cannot be asked for the time limit: %s", error)
        else:
            self.ends_at = float("inf") if left is None else time.monotonic() + left

    def _tick(self, stage: Stage | None) -> bool:
        if self.rank == 0 and not self.unit:
            self.tracker.poll(changed=stage != self.stage)
            self.stage = stage
        if not self.warned and self._left() < warning_lead_s(self.resources):
            # The limit may have been raised since the job began.
            self._read_time_limit()
        if not self.warned and (self.warnings.received or self._left() < warning_lead_s(self.resources)):
            self.warned = True
            if self.rank == 0:
                note_interruption(self.launch, self.work, self._warning())
        if self._left() < _LAST_MOMENT_S:
            raise Unfinished
        return self.warned

    def _left(self) -> float:
        return self.ends_at - time.monotonic()

    def _warning(self) -> str:
        return self.warnings.received.name if self.warnings.received else "the time limit"

    def _requeue(self, reason: str) -> int:
        if self.rank != 0:
            # Any other status would have srun kill rank 0 before it has requeued the job.
            return 0
        note_interruption(self.launch, self.work, reason)
        # After SIGTERM, Slurm has already decided whether the job is requeued or cancelled.
        if self.warnings.received != signal.SIGTERM:
            try:
                log.info("Requeueing job %s.", self.id)
                slurm.call("scontrol", "requeue", self.id)
            except slurm.SlurmError as error:
                log.warning("The monitor will submit this work again, since requeueing failed: %s", error)
        return 1


if __name__ == "__main__":
    fail_early(*sys.argv[1:])
