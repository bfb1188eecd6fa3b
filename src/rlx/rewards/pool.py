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
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlx.errors import RlxError
from rlx.processes import environment_without_rank, start_tethered
from rlx.rewards import wire
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RUN_TESTS
from rlx.rewards.sandbox import scratch
from rlx.rewards.stopwatch import LEAST_SHARE, TICK, Stopwatch, has_ended
from rlx.rewards.worker import Setup, failure
from rlx.trajectory import Grade

# For importing a reward, which may load a model.
LOADING_SECONDS = 600


@dataclass
class Job:
    # A built-in reward's name, or FILE.py:NAME.
    reward: str
    # None only loads the reward.
    attempt: Attempt | None
    grade: Grade | None = None
    lost_a_worker: bool = False


class Worker:
    """It starts at once, and needs `set_up` before its first job."""

    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.job: Job | None = None
        self.link, far_end = socket.socketpair()
        self._folder = Path(tempfile.gettempdir(), f"rlx-sandbox-{os.urandom(8).hex()}")
        with far_end:
            self.process, self._lifeline = start_tethered(
                [sys.executable, "-Pu", "-m", "rlx.rewards.worker", str(far_end.fileno()), str(self._folder)],
                {"OMP_NUM_THREADS": "1", **environment_without_rank(), "PYTHONHASHSEED": "0"},
                far_end.fileno(),
            )
        self.watch = Stopwatch(self.process.pid)

    def set_up(self, setup: Setup) -> None:
        self._send(setup)

    def begin(self, job: Job) -> None:
        """Grade, or first load the reward: `is_loading` says which."""
        self.job = job
        self.is_loading = job.attempt is None or job.reward not in self.loaded
        self._send((job.reward, None if self.is_loading else job.attempt))
        self.watch = Stopwatch(self.process.pid)

    def stop(self) -> int:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        code = self.process.wait()
        self.link.close()
        os.close(self._lifeline)
        if self._folder.exists():
            # A killed program may still be finishing a write. A stray temporary folder is no failure.
            with suppress(OSError, subprocess.CalledProcessError):
                scratch.empty(self._folder / "scratch")
            shutil.rmtree(self._folder, ignore_errors=True)
        return code

    def _send(self, message: object) -> None:
        # A worker that has died is noticed when we read from it.
        with suppress(ConnectionError):
            wire.send(self.link.fileno(), pickle.dumps(message))


class Pool:
    def __init__(self, setup: Setup, size: int, started: Sequence[Worker] = ()) -> None:
        # What loading the rewards had to say.
        self.notes: list[str] = []
        self._setup, self._size = setup, size
        self._workers = list(started[:size])
        for worker in self._workers:
            worker.set_up(setup)
        for worker in started[size:]:
            worker.stop()

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill in each job's grade."""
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
                    if worker.link.fileno() in ready:
                        self._collect(worker, waiting)
                    elif worker.watch.update():
                        self._supervise(worker, waiting)
        except BaseException:
            # Replies that are still on their way would be taken for those of the next call.
            self.close()
            raise

    def start(self, count: int) -> None:
        """Have this many workers, at most the pool's size, without waiting for them."""
        while len(self._workers) < min(count, self._size):
            self._workers.append(Worker())
            self._workers[-1].set_up(self._setup)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _hand_out(self, waiting: deque[Job]) -> list[Worker]:
        """Returns the busy workers."""
        self.start(len(waiting) + sum(worker.job is not None for worker in self._workers))
        for worker in self._workers:
            if waiting and worker.job is None:
                worker.begin(waiting.popleft())
        return [worker for worker in self._workers if worker.job is not None]

    def _collect(self, worker: Worker, waiting: deque[Job]) -> None:
        try:
            reply = pickle.loads(wire.receive(worker.link.fileno()))
        except EOFError:
            self._replace(worker, waiting)
            return
        if isinstance(reply, RlxError):
            raise reply
        job, worker.job = worker.job, None
        assert job is not None
        if not worker.is_loading:
            job.grade = reply
            return
        worker.loaded.add(job.reward)
        self.notes += [line for line in reply if line not in self.notes]
        if job.attempt is not None:
            worker.begin(job)

    def _supervise(self, worker: Worker, waiting: deque[Job]) -> None:
        job, seconds, deadline = worker.job, worker.watch.seconds, self._setup.cfg.deadline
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
                job.grade = failure("grader_error", "the worker stopped responding")
        elif seconds > deadline:
            self._dismiss(worker)
            job.grade = failure("timeout", f"the reward took more than {deadline:g} s")

    def _replace(self, worker: Worker, waiting: deque[Job]) -> None:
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
            job.grade = failure("grader_error", f"the worker died twice on this completion ({ending})")

    def _dismiss(self, worker: Worker) -> int:
        self._workers.remove(worker)
        return worker.stop()
