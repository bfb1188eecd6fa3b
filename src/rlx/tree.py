"""The rollout tree. At a node each agent samples a group, and each joint action may lead to a next node."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import TypeVar

from rlx.trajectory import Trajectory

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
# One trajectory for each agent, in their order.
Action = list[Trajectory]


@dataclass(frozen=True)
class Node:
    dataset: str | None
    task: int
    variant: str | None
    # The joint actions that led here, oldest first.
    path: tuple[Action, ...] = ()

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


def _node_of(item: Trajectory) -> Hashable:
    return item.dataset, item.task, item.variant, item.turn, item.parent


def join(sampled: Sequence[Trajectory], crossed: bool) -> list[Action]:
    """A turn's joint actions. Each node's are numbered in a range of their own."""
    actions = []
    for node in grouped(sampled, _node_of).values():
        groups = grouped(node, lambda item: item.agent).values()
        combinations = list(product(*groups) if crossed else zip(*groups, strict=True))
        first = (node[0].parent or 0) * len(combinations)
        for joint, parts in enumerate(combinations, start=first):
            actions.append([replace(part, joint=joint) for part in parts])
    return actions


def actions_of(graded: Iterable[Trajectory]) -> list[Action]:
    actions = grouped(graded, lambda item: (_node_of(item), item.joint)).values()
    return [sorted(action, key=lambda item: item.agent) for action in actions]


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
    return [node for node in nodes.values() if len(node.path) == turn]
