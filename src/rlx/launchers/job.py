"""What each Slurm task runs: it supervises one rank, on one unit or on the whole graph."""

import logging
import os
import signal
import socket
import sys
import time

from rlx.config.launcher import Resources
from rlx.errors import RlxError
from rlx.launchers import slurm
from rlx.launchers.ending import complete, conclude
from rlx.launchers.ranks import Placement
from rlx.launchers.sbatch import warning_lead_s
from rlx.launchers.supervisor import Unfinished, Warnings, free_port, supervise
from rlx.plan import Stage
from rlx.runs.attempts import count_attempt, note_interruption
from rlx.runs.checkpoints import rewind
from rlx.runs.directory import Run
from rlx.runs.launch import EVERYTHING, Launch, Outcome
from rlx.runs.publish import appears, read_json, write_json
from rlx.stages.protocol import start_logging
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

# The time that requeueing needs before Slurm ends the job.
_LAST_MOMENT_S = 5


def run_job(run: str, number: int, work: str) -> None:
    """`work` is a unit's path, or EVERYTHING."""
    start_logging()
    with Warnings() as warnings:
        sys.exit(Job(Launch(Run.open(run), number), work, warnings).run())


class Job:
    def __init__(self, launch: Launch, work: str, warnings: Warnings) -> None:
        env = os.environ
        self.launch, self.work, self.warnings = launch, work, warnings
        self.unit = None if work == EVERYTHING else launch.graph.unit(work)
        self.resources: Resources = launch.cfg.resources(self.unit.stage.job if self.unit else "allocation")
        array = "SLURM_ARRAY_JOB_ID" in env
        self.id = (
            f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if array else env["SLURM_JOB_ID"]
        )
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
        except Unfinished as stop:
            return self._requeue(str(stop) or self._warning())
        except RlxError as error:
            stage = (
                self.unit.stage if self.unit else next((unit.stage for unit in self.launch.pending()), None)
            )
            outcome = Outcome.failure(str(error), stage, self.launch.log(self.id, self.rank))
        if outcome and self.warnings.received == signal.SIGTERM and not self.launch.outcome():
            # Slurm is ending the job, which may be all that went wrong.
            return self._requeue(str(outcome))
        if outcome:
            return self._fail(outcome)
        if self.rank == 0:
            if not self.unit:
                return int(complete(self.launch, self.tracker).state != "completed")
            # A job that overruns its limit takes its dependants with it. The next one can tell MLflow.
            if self.unit.stage.measures and not self.warned:
                self.tracker.flush(patience=max(0, min(60, self._left() - 2 * _LAST_MOMENT_S)))
        return 0

    def _fail(self, outcome: Outcome) -> int:
        log.error("The run %s", outcome)
        if self.launch.outcome() and outcome.state == "cancelled":
            return 1
        if self.launch.outcome():
            # A task that exits takes its peers with it, and one of them may be telling MLflow.
            appears(self.launch.closed, patience=60, give_up=lambda: self.warnings.received is not None)
        else:
            conclude(self.launch, outcome, self.tracker)
        return 1

    def _place(self) -> Placement:
        env = os.environ
        size, nodes = int(env["SLURM_NTASKS"]), int(env["SLURM_JOB_NUM_NODES"])
        visible = len(os.sched_getaffinity(0))
        cpus = min(visible, int(env.get("SLURM_CPUS_PER_TASK") or max(1, visible * nodes // size)))
        master = self._meet(nodes) if size > 1 else ("127.0.0.1", 0)
        ranks = [(self.rank, int(env["SLURM_LOCALID"]))]
        return Placement(ranks, size, nodes, master, cpus, cpus, gpus=self.resources.gpus > 0)

    def _meet(self, nodes: int) -> tuple[str, int]:
        """Rank 0 picks a port that is really free, and leaves its address for the others."""
        file = self.launch.path / "addresses" / f"{self.id}-{os.environ.get('SLURM_RESTART_COUNT', 0)}.json"
        if self.rank == 0:
            write_json(file, [socket.gethostname() if nodes > 1 else "127.0.0.1", free_port()])
        elif not appears(file, patience=600, give_up=self.launch.closed.exists):
            raise RlxError(
                f"Rank 0 never wrote {file}. The run must be on a file system that all nodes share."
            )
        host, port = read_json(file)
        return host, port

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
