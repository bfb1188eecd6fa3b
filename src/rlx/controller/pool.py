"""The worker processes, and the thread that collects what they send."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from rlx.controller.staleness import RowGroup
from rlx.controller.worker import WorkerSettings
from rlx.processes import Child, environment_without_rank
from rlx.rewards.grader import usable_cpus
from rlx.trajectory import Trajectory

# The trajectories of some groups, group by group.
Sampled = list[list[Trajectory]]

_POLL_S = 0.1


@dataclass
class WorkerHandle:
    child: Child
    # Of the weights that it holds. None while it starts.
    version: int | None = None
    groups: list[RowGroup] = field(default_factory=list)

    def sample(self, groups: list[RowGroup]) -> None:
        self.groups = groups
        self.child.send(requests=[group.request for group in groups])


def start_worker(number: int, workers: int) -> Child:
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // workers))}
    command = [sys.executable, "-Pu", "-m", "rlx.controller.worker"]
    return Child(f"Rollout worker {number}", command, threads | environment_without_rank())


class RolloutWorkers:
    """Its state changes only under `changed`, which is notified each time, and held during `on_sampled`."""

    def __init__(
        self, changed: threading.Condition, on_sampled: Callable[[list[RowGroup], Sampled], None]
    ) -> None:
        self._changed, self._on_sampled = changed, on_sampled
        self.handles: list[WorkerHandle] = []
        self.failure: BaseException | None = None
        self.exiting = threading.Event()
        self.collector = threading.Thread(target=self._collect, name="rlx-collector", daemon=True)

    def start(self, settings: WorkerSettings, weights: Path, version: int, gpus: Sequence[list[int]]) -> None:
        """One worker for each entry of `gpus`."""
        for number in range(len(gpus)):
            self.handles.append(WorkerHandle(start_worker(number, len(gpus))))
        # Only now, since sending a tokenizer waits until the worker has started.
        for handle, own in zip(self.handles, gpus, strict=True):
            handle.child.send(settings=settings, weights=weights, version=version, gpus=own)
        self.collector.start()

    def holds(self, version: int) -> bool:
        return all(handle.version == version for handle in self.handles)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def stop(self) -> None:
        self.exiting.set()
        if self.collector.is_alive():
            self.collector.join()
        with self._changed:
            while self.handles:
                self.handles.pop().child.kill()

    def _collect(self) -> None:
        try:
            while not self.exiting.is_set():
                wait([handle.child.link for handle in self.handles], _POLL_S)
                for handle in self.handles:
                    if message := handle.child.receive(0):
                        with self._changed:
                            handle.version = message.get("version", handle.version)
                            if "sampled" in message:
                                groups, handle.groups = handle.groups, []
                                self._on_sampled(groups, message["sampled"])
                            self._changed.notify_all()
        except BaseException as error:
            self.fail(error)
