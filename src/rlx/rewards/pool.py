"""Warm worker processes: handing out work, the deadline, and workers that die."""

import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlx.errors import RlxError
from rlx.processes import environment_without_rank, start_tethered
from rlx.rewards import wire
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RUN_TESTS
from rlx.rewards.conventions import Parameters
from rlx.rewards.loaded import WorkerReply, WorkerSetup, failure, gym_folder
from rlx.rewards.sandbox import scratch
from rlx.rewards.stopwatch import LEAST_SHARE, TICK, Stopwatch, has_ended
from rlx.trajectory import Grade, Verdict

# For importing a reward, which may load a model.
LOADING_SECONDS = 600


@dataclass
class GradingJob:
    # A built-in reward's name, or a user's function.
    reward: str
    # Several only for a function that takes a batch. With none, the reward is only loaded.
    attempts: Sequence[Attempt]
    grades: list[Grade] = field(default_factory=list)
    lost_a_worker: bool = False

    def fail(self, verdict: Verdict, error: str) -> None:
        self.grades = [failure(verdict, error) for _ in self.attempts]


class GradingWorker:
    """It starts at once, and needs `set_up` before its first job."""

    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.job: GradingJob | None = None
        self.link, far_end = socket.socketpair()
        self._folder = Path(tempfile.gettempdir(), f"rlx-sandbox-{os.urandom(8).hex()}")
        with far_end:
            self.process, self._lifeline = start_tethered(
                [sys.executable, "-Pu", "-m", "rlx.rewards.worker", str(far_end.fileno()), str(self._folder)],
                {"OMP_NUM_THREADS": "1", **environment_without_rank(), "PYTHONHASHSEED": "0"},
                far_end.fileno(),
            )
        self.watch = Stopwatch(self.process.pid)

    def set_up(self, setup: WorkerSetup) -> None:
        self._send(setup)

    def begin(self, job: GradingJob) -> None:
        """Grade, or first load the reward: `is_loading` says which."""
        self.job = job
        self.is_loading = not job.attempts or job.reward not in self.loaded
        self._send((job.reward, [] if self.is_loading else job.attempts))
        self.watch = Stopwatch(self.process.pid)

    def stop(self) -> int:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        code = self.process.wait()
        self.link.close()
        os.close(self._lifeline)
        for folder in filter(Path.exists, (self._folder, gym_folder(self._folder))):
            # A killed program may still be finishing a write. A stray temporary folder is no failure.
            with suppress(OSError, subprocess.CalledProcessError):
                scratch.empty(folder / "scratch")
            shutil.rmtree(folder, ignore_errors=True)
        return code

    def _send(self, message: object) -> None:
        # A worker that has died is noticed when we read from it.
        with suppress(ConnectionError):
            wire.send(self.link.fileno(), pickle.dumps(message))


class Pool:
    def __init__(self, setup: WorkerSetup, size: int, started: Sequence[GradingWorker] = ()) -> None:
        # What the rewards had to say.
        self.notes: list[str] = []
        self.setup, self._size = setup, size
        self._parameters: dict[str, Parameters] = {}
        self._workers = list(started[:size])
        for worker in self._workers:
            worker.set_up(setup)
        for worker in started[size:]:
            worker.stop()

    def load(self, reward: str) -> None:
        self.run([GradingJob(reward, [])])

    def parameters(self, function: str) -> Parameters:
        if function not in self._parameters:
            self.load(function)
        return self._parameters[function]

    def run(
        self, jobs: Sequence[GradingJob], should_pause: Callable[[GradingJob], bool] = lambda job: False
    ) -> None:
        """Fill in each job's grades. Once `should_pause` says so of a graded job, no more are begun."""
        waiting = deque(jobs)
        try:
            for worker in [worker for worker in self._workers if has_ended(worker.process.pid)]:
                self._dismiss(worker)
            while busy := self._hand_out(waiting):
                poller = select.poll()
                for worker in busy:
                    poller.register(worker.link, select.POLLIN)
                ready = dict(poller.poll(TICK * 1000))
                for worker in busy:
                    job = worker.job
                    if worker.link.fileno() in ready:
                        self._collect(worker, waiting)
                    elif worker.watch.update():
                        self._supervise(worker, waiting)
                    if job and job.grades and should_pause(job):
                        waiting.clear()
        except BaseException:
            # Replies that are still on their way would be taken for those of the next call.
            self.close()
            raise

    def start(self, count: int) -> None:
        """Have this many workers, at most the pool's size, without waiting for them."""
        while len(self._workers) < min(count, self._size):
            self._workers.append(GradingWorker())
            self._workers[-1].set_up(self.setup)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _hand_out(self, waiting: deque[GradingJob]) -> list[GradingWorker]:
        """Returns the busy workers."""
        self.start(len(waiting) + sum(worker.job is not None for worker in self._workers))
        for worker in self._workers:
            if waiting and worker.job is None:
                worker.begin(waiting.popleft())
        return [worker for worker in self._workers if worker.job is not None]

    def _collect(self, worker: GradingWorker, waiting: deque[GradingJob]) -> None:
        try:
            reply: WorkerReply | RlxError = pickle.loads(wire.receive(worker.link.fileno()))
        except EOFError:
            self._replace(worker, waiting)
            return
        if isinstance(reply, RlxError):
            raise reply
        job, worker.job = worker.job, None
        assert job is not None
        self.notes += [line for line in reply.notes if line not in self.notes]
        if not worker.is_loading:
            job.grades = reply.grades
            return
        worker.loaded.add(job.reward)
        if reply.parameters:
            self._parameters[job.reward] = reply.parameters
        if job.attempts:
            worker.begin(job)

    def _supervise(self, worker: GradingWorker, waiting: deque[GradingJob]) -> None:
        job, seconds, deadline = worker.job, worker.watch.seconds, self.setup.cfg.deadline
        assert job is not None
        if has_ended(worker.process.pid):
            # A child of the user's function holds the link open.
            self._replace(worker, waiting)
        elif worker.is_loading:
            if seconds > LOADING_SECONDS:
                raise RlxError(f"The reward {job.reward} took more than {LOADING_SECONDS} s to load.")
        elif job.reward in RUN_TESTS:
            # The worker only waits, and times its programs itself. This is for a worker that is stuck.
            if seconds > 60 + 2 * deadline / LEAST_SHARE:
                self._dismiss(worker)
                job.fail("grader_error", "the worker stopped responding")
        elif seconds > deadline * len(job.attempts):
            self._dismiss(worker)
            job.fail("timeout", f"the reward took more than {deadline:g} s")

    def _replace(self, worker: GradingWorker, waiting: deque[GradingJob]) -> None:
        """One death may be anyone's doing, such as the OOM killer's. Only a second is the job's."""
        job, code = worker.job, self._dismiss(worker)
        assert job is not None
        ending = f"signal {-code}" if code < 0 else f"exit status {code}"
        if not job.lost_a_worker:
            job.lost_a_worker = True
            waiting.appendleft(job)
        elif worker.is_loading:
            raise RlxError(f"The worker died twice while loading the reward {job.reward} ({ending}).")
        else:
            job.fail("grader_error", f"the worker died twice on this completion ({ending})")

    def _dismiss(self, worker: GradingWorker) -> int:
        self._workers.remove(worker)
        return worker.stop()
