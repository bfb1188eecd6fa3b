"""The process that stands beside the ranks. It imports no torch, and outlives them to say how they ended."""

import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from rlx.errors import RlxError
from rlx.launchers.hangs import HangDetector
from rlx.launchers.ranks import WARNINGS, Placement, Rank
from rlx.plan import Stage
from rlx.runs.launch import Launch, Outcome
from rlx.stages.protocol import INTERRUPTED

log = logging.getLogger(__name__)


class Unfinished(Exception):
    """The ranks stopped, or were stopped, with work left that a restart can take up."""


@dataclass
class Warnings:
    """While entered, collects the signals that warn of the end."""

    received: signal.Signals | None = None
    numbers: tuple[signal.Signals, ...] = WARNINGS

    def __enter__(self) -> "Warnings":
        self.before = {number: signal.signal(number, self._note) for number in self.numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def may_have_killed(self, launch: Launch) -> bool:
        """Whether the signal may be all that went wrong with a rank that has failed since.

        After SIGTERM Slurm is ending the job. Apptainer undoes "ignore", so there the rank dies of SIGUSR2
        too. That is as well: so does the mount of its image, and graded programs would then fail.
        """
        return self.received == signal.SIGTERM or bool(self.received and launch.cfg.launcher.container)

    def _note(self, number: int, frame: Any) -> None:
        # SIGTERM says that the end has been decided, which no later signal takes back.
        if self.received != signal.SIGTERM:
            self.received = signal.Signals(number)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def supervise(
    launch: Launch,
    unit: str | None,
    place: Placement,
    job_id: str | None,
    tick: Callable[[Stage | None], bool],
) -> Outcome | None:
    """Run the ranks to their end. Returns None if they finished, or else what ends the launch.

    `tick` is called several times a second with the current stage. It returns whether to warn the ranks.
    """
    given = launch.graph.unit(unit).stage if unit else None
    with ExitStack() as stack:
        ranks: list[Rank] = []
        for index, (number, _) in enumerate(place.ranks):
            # In a job, Slurm already sends this task's output to the rank's log.
            file = (
                sys.stderr.buffer
                if job_id
                else stack.enter_context((launch.path / launch.log(None, number)).open("ab"))
            )
            try:
                ranks.append(Rank(launch, unit, place, index, file))
            except RlxError as error:
                return Outcome.failure(str(error), given, launch.log(job_id, number))
            stack.callback(ranks[-1].kill)

        hangs = HangDetector(launch, job_id, ranks, place.world_size, lanes=not unit)
        warned, checked = False, time.monotonic()
        while True:
            statuses = [rank.process.poll() for rank in ranks]
            for rank in ranks:
                if cause := rank.failure():
                    # Its peers notice a dead node minutes before Slurm does.
                    if rank.lost_peer and place.nodes > 1 and not launch.outcome():
                        raise Unfinished(f"rank {rank.number} lost a peer ({cause[:200]})")
                    stage = given or rank.stage or next((unit.stage for unit in launch.pending()), None)
                    return Outcome.failure(cause, stage, launch.log(job_id, rank.number))
            if None not in statuses:
                if INTERRUPTED in statuses:
                    raise Unfinished
                return None
            if time.monotonic() > checked + 1:
                checked = time.monotonic()
                if outcome := launch.outcome():
                    return outcome
                if hang := hangs.check():
                    rank, cause = hang
                    stage = given or rank.stage or next((unit.stage for unit in launch.pending()), None)
                    return Outcome.failure(cause, stage, launch.log(job_id, rank.number))
            if tick(ranks[0].stage) and not warned:
                warned = True
                log.warning("Asked to stop: saving progress first.")
                for rank in ranks:
                    rank.warn()
            time.sleep(0.1)
