"""The capacity rule, and the order in which groups are handed over. One manager serves all workers."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from rlx.controller.batch import Episode
from rlx.data.task import Task
from rlx.rollout.generation import GroupRequest


@dataclass(eq=False)
class RowGroup:
    """The samples of one row."""

    task: Task
    request: GroupRequest
    # Whether it came by `submit`, and so counts towards the capacity.
    streamed: bool
    # None until it is sampled and graded.
    episodes: list[Episode] | None = None


class StalenessManager:
    def __init__(self, batch_size: int, staleness: int, most_running: int, version: int) -> None:
        self.batch_size, self.staleness, self.most_running = batch_size, staleness, most_running
        self.version = version
        # Handing groups over never lowers it. A resumed loop has used one batch for each version.
        self.accepted = version * batch_size
        self.running = 0
        self.waiting: deque[RowGroup] = deque()
        # Running or accepted, and not yet handed over, in the order in which they started.
        self.started: deque[RowGroup] = deque()

    @property
    def allowance(self) -> int:
        """How many more groups may start before the next version."""
        return (self.staleness + self.version + 1) * self.batch_size - self.accepted - self.running

    @property
    def startable(self) -> int:
        return max(0, min(self.most_running - self.running, self.allowance, len(self.waiting)))

    def start(self, most: int) -> list[RowGroup]:
        groups = [self.waiting.popleft() for _ in range(min(most, self.startable))]
        self.started += groups
        self.running += len(groups)
        return groups

    def finish(self, group: RowGroup, accepted: bool) -> None:
        self.running -= 1
        if accepted:
            self.accepted += 1
        else:
            self.started.remove(group)

    def take(self, count: int) -> list[RowGroup] | None:
        """The groups that started first, once all are finished.

        If later ones could overtake a slow group, it would arrive staler than the rule intends.
        """
        if sum(group.episodes is not None for group in islice(self.started, count)) < count:
            return None
        return [self.started.popleft() for _ in range(count)]

    def restart_running(self) -> None:
        self.waiting.extendleft(group for group in reversed(self.started) if group.episodes is None)
        self.started = deque(group for group in self.started if group.episodes is not None)
        self.running = 0
