"""The rollout tree. At a node each agent samples a group, and each joint action may lead to a next node."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import TypeVar

from rlx.trajectory import Grade, TaskKey, Trajectory

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
# One trajectory for each agent, in their order.
Action = list[Trajectory]
_COMBINATIONS: dict[str, Callable[..., Iterable[tuple[Trajectory, ...]]]] = {
    "aligned": partial(zip, strict=True),
    "cross": product,
}


@dataclass(frozen=True)
class Node:
    dataset: str | None
    task: int
    variant: str | None
    # The joint actions that led here, oldest first.
    path: tuple[Action, ...] = ()

    @property
    def task_key(self) -> TaskKey:
        return self.dataset, self.task

    @property
    def turn(self) -> int:
        return len(self.path)

    @property
    def parent(self) -> int | None:
        return self.path[-1][0].joint if self.path else None

    def history(self, agent: int) -> list[tuple[str, str]]:
        """What the agent wrote on this branch, and what it was told."""
        return [(action[agent].text, action[agent].feedback or "") for action in self.path]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """In order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def split_evenly(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """In order, into `count` shares whose sizes differ by at most one."""
    return [items[share * len(items) // count : (share + 1) * len(items) // count] for share in range(count)]


def _node_of(item: Trajectory) -> Hashable:
    return item.dataset, item.task, item.variant, item.turn, item.parent


def join(sampled: Sequence[Trajectory], joint: str) -> list[Action]:
    """A turn's joint actions, by `team.joint`. Each node's are numbered in a range of their own."""
    combine = _COMBINATIONS[joint]
    actions = []
    for node in grouped(sampled, _node_of).values():
        groups = grouped(node, lambda item: item.agent).values()
        combinations = list(combine(*groups))
        first = (node[0].parent or 0) * len(combinations)
        for number, members in enumerate(combinations, start=first):
            actions.append([replace(member, joint=number) for member in members])
    return actions


def actions_of(graded: Iterable[Trajectory]) -> list[Action]:
    actions = grouped(graded, lambda item: (_node_of(item), item.joint)).values()
    return [sorted(action, key=lambda item: item.agent) for action in actions]


def episodes_of(turns: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """The turns of each episode, in order."""
    episodes = grouped(turns, lambda item: (item.task_key, item.variant, item.sample)).values()
    return [sorted(episode, key=lambda item: item.turn) for episode in episodes]


def episode_grade(turns: Sequence[Trajectory]) -> Grade:
    """The last turn's, with the sum of all turns' rewards and of their components."""
    grades = [item.grade for item in turns if item.grade]
    components: dict[str, float] = defaultdict(float)
    for grade in grades:
        for name, value in grade.components.items():
            components[name] += value
    detail = json.loads(grades[-1].detail or "{}") | {"components": components}
    return replace(grades[-1], reward=math.fsum(grade.reward for grade in grades), detail=json.dumps(detail))


def continuing(actions: Sequence[Action], stop_above: float | None) -> list[Action]:
    """The joint actions that get another turn in training. One without a known reward gets none."""
    known = [action for action in actions if action[0].grade and action[0].grade.verdict != "grader_error"]
    return [
        action
        for node in grouped(known, lambda action: _node_of(action[0])).values()
        if stop_above is None or fmean(each[0].grade.reward for each in node if each[0].grade) <= stop_above
        for action in node
    ]


def next_nodes(earlier: Sequence[Trajectory], turn: int) -> list[Node]:
    """The nodes of `turn`: one after each joint action of the turn before that was given feedback."""
    nodes: dict[tuple[object, ...], Node] = {}
    for action in sorted(actions_of(earlier), key=lambda action: action[0].turn):
        first = action[0]
        if first.feedback is not None:
            root = first.dataset, first.task, first.variant
            path = nodes[*root, first.turn - 1, first.parent].path if first.turn else ()
            nodes[*root, first.turn, first.joint] = Node(*root, (*path, action))
    return [node for node in nodes.values() if node.turn == turn]
