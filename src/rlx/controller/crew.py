"""The worker processes, and the thread that collects what they send."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from rlx.controller.ledger import Group
from rlx.controller.worker import Setup
from rlx.processes import Child, environment_without_rank
from rlx.rewards.grader import usable_cpus
from rlx.trajectory import Completion

# Each sample of some groups, in order, with the version of each of its tokens.
Sampled = list[tuple[Completion, list[int]]]

_POLL_S = 0.1


@dataclass
class Member:
    child: Child
    # Of the weights that it holds. None while it starts.
    version: int | None = None
    groups: list[Group] = field(default_factory=list)

    def sample(self, groups: list[Group]) -> None:
        self.groups = groups
        self.child.send(
            prompts=[group.prompt_ids for group in groups for _ in group.seeds],
            seeds=[seed for group in groups for seed in group.seeds],
        )


def start_worker(number: int, workers: int) -> Child:
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // workers))}
    command = [sys.executable, "-Pu", "-m", "rlx.controller.worker"]
    return Child(f"Rollout worker {number}", command, threads | environment_without_rank())


class Crew:
    """Its state changes only under `changed`, which is notified each time, and held during `on_sampled`."""

    def __init__(
        self, changed: threading.Condition, on_sampled: Callable[[list[Group], Sampled], None]
    ) -> None:
        self._changed, self._on_sampled = changed, on_sampled
        self.members: list[Member] = []
        self.failure: BaseException | None = None
        self.exiting = threading.Event()
        self.collector = threading.Thread(target=self._collect, name="rlx-collector", daemon=True)

    def start(self, setup: Setup, weights: Path, version: int, gpus: Sequence[list[int]]) -> None:
        """One worker for each entry of `gpus`."""
        for number, own in enumerate(gpus):
            self.members.append(Member(start_worker(number, len(gpus))))
            self.members[-1].child.send(setup=setup, weights=weights, version=version, gpus=own)
        self.collector.start()

    def holds(self, version: int) -> bool:
        return all(member.version == version for member in self.members)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def stop(self) -> None:
        self.exiting.set()
        if self.collector.is_alive():
            self.collector.join()
        with self._changed:
            while self.members:
                self.members.pop().child.kill()

    def _collect(self) -> None:
        try:
            while not self.exiting.is_set():
                wait([member.child.link for member in self.members], _POLL_S)
                for member in self.members:
                    if message := member.child.receive(0):
                        with self._changed:
                            member.version = message.get("version", member.version)
                            if "sampled" in message:
                                groups, member.groups = member.groups, []
                                self._on_sampled(groups, message["sampled"])
                            self._changed.notify_all()
        except BaseException as error:
            self.fail(error)
