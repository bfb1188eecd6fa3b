"""`launcher.wait=true`: follows submitted runs from the login node until they end."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlx.cli.progress import RunProgress, progress_bars
from rlx.launchers.preflight import Request
from rlx.launchers.slurm import SlurmError
from rlx.launchers.start import launch_environment, submit_all
from rlx.launchers.status import ENDED, status
from rlx.runs.launch import Launch, Outcome
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_POLL_S = 5


@dataclass
class _Followed:
    request: Request
    progress: RunProgress
    ending: tuple[Launch, Outcome] | None = None
    # When its jobs were first seen gone without an outcome.
    silent_since: float | None = None
    # Units that were pending when this process last submitted for it.
    work_left: float = math.inf

    def poll(self, details: dict[str, int]) -> None:
        now = status(self.request.run)
        self.progress.show()
        if now.state not in ENDED or not (now.launch and now.outcome):
            self.silent_since = None
            return
        # Only while the run gets further, since a monitor without Slurm may have missed a failure.
        if now.outcome.needs_login_node and (left := len(now.launch.pending())) < self.work_left:
            self.work_left = left
            log.info("Compute nodes cannot submit, so the next jobs are submitted from here.")
            submit_all([replace(self.request, last=now.launch)], details)
            return
        # A job's record of the end may reach this node some time after the job has gone.
        self.silent_since = self.silent_since or time.monotonic()
        overdue = time.monotonic() - self.silent_since >= self.request.cfg.launcher.filesystem_wait_s
        if now.launch.outcome() or overdue:
            now.launch.decide(now.outcome)
            # The login node may reach a server that compute nodes cannot.
            with launch_environment(self.request.cfg):
                Tracker(now.launch).flush()
            self.ending = now.launch, now.outcome


def wait(awaited: Sequence[tuple[Request, Launch]], details: dict[str, int]) -> list[tuple[Launch, Outcome]]:
    """Each run's last launch, and how it ended."""
    with progress_bars() as bars:
        runs = [
            _Followed(request, RunProgress(launch, bars, len(awaited) > 1)) for request, launch in awaited
        ]
        try:
            while left := [run for run in runs if not run.ending]:
                time.sleep(max(_POLL_S, len(left)))
                for run in left:
                    try:
                        run.poll(details)
                    except SlurmError as error:
                        log.warning("Still waiting. %s", error)
        except KeyboardInterrupt:
            log.warning("No longer waiting. The jobs go on; `rlx cancel RUN` stops them.")
            raise
    return [run.ending for run in runs if run.ending]
