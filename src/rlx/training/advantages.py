"""Returns over a tree of turns, the groups worth training on, and how each response compares in its group."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rlx.errors import RlxError
from rlx.training.config import TrainerConfig
from rlx.trajectory import Trajectory

# The task, the turn, and a joint action's number there.
Joint = tuple[int, int, int]


@dataclass(frozen=True)
class Group:
    """One agent's distinct completions at one node, and the return of each."""

    members: list[Trajectory]
    returns: list[float]


def joint_returns(trajectories: Sequence[Trajectory], discount: float) -> dict[Joint, float]:
    """The return of each of one agent's joint actions, except those that failures of the grader hide."""
    if len(set(map(_joint, trajectories))) < len(trajectories):
        raise ValueError("An agent has two trajectories in one joint action.")
    returns: dict[Joint, float] = {}
    children: dict[Joint, list[Joint]] = defaultdict(list)
    for each in sorted(trajectories, key=lambda each: -each.turn):
        if each.parent is not None:
            children[each.task, each.turn - 1, each.parent].append(_joint(each))
        if each.grade is not None and each.grade.verdict == "grader_error":
            continue
        if each.grade is None or not math.isfinite(each.grade.reward):
            raise RlxError(f"A response to task {each.task_id} has no finite reward. Check the reward.")
        later = children.get(_joint(each))
        if not later or not discount:
            returns[_joint(each)] = each.grade.reward
        elif known := [returns[child] for child in later if child in returns]:
            returns[_joint(each)] = each.grade.reward + discount * statistics.fmean(known)
    return returns


def select_groups(trajectories: Sequence[Trajectory], cfg: TrainerConfig, agent: int = 0) -> list[Group]:
    """An agent's groups to train on, in order of task, turn, parent and sample."""
    own = [each for each in trajectories if each.agent == agent]
    returns = joint_returns(own, cfg.discount)
    nodes: dict[tuple[int, int, int | None], dict[int, list[Trajectory]]] = defaultdict(dict)
    for each in sorted(own, key=lambda each: (each.task, each.turn, each.parent, each.sample, each.joint)):
        if each.completion.tokens:
            nodes[each.task, each.turn, each.parent].setdefault(each.sample, []).append(each)
    groups = []
    for node in nodes.values():
        members, sums, correct = [], [], []
        for copies in node.values():
            if known := [each for each in copies if _joint(each) in returns]:
                members.append(known[0])
                # In a sum over crossed joint actions, the mean of the others stands in for a missing return.
                sums.append(len(copies) * statistics.fmean(returns[_joint(each)] for each in known))
                correct += [each.grade.correct for each in known if each.grade]
        in_range = members and cfg.min_group_accuracy <= statistics.fmean(correct) <= cfg.max_group_accuracy
        if in_range and not (cfg.drop_constant_groups and _is_constant(sums)):
            groups.append(Group(members, sums))
    return groups


def trained(trajectories: Sequence[Trajectory], cfg: TrainerConfig) -> list[Trajectory]:
    """The very objects whose completions are trained on. A task's part depends on no other task."""
    agents = sorted({each.agent for each in trajectories})
    return [
        each
        for agent in agents
        for group in select_groups(trajectories, cfg, agent)
        for each in group.members
    ]


def group_advantages(groups: Sequence[Sequence[float]], baseline: str, scale: str) -> list[list[float]]:
    """From each group's returns. Centring and scaling are separate, or all baselines would be the same."""
    if scale == "batch_std":
        spreads = [_spread([each for group in groups for each in group], "sample_std")] * len(groups)
    else:
        spreads = [_spread(group, scale) for group in groups]
    return [
        [each / spread for each in _centred(group, baseline)]
        for group, spread in zip(groups, spreads, strict=True)
    ]


def _centred(returns: Sequence[float], baseline: str) -> Sequence[float]:
    if baseline == "none":
        return returns
    if _is_constant(returns):
        return [0.0] * len(returns)
    if baseline == "leave_one_out":
        total = math.fsum(returns)
        return [each - (total - each) / (len(returns) - 1) for each in returns]
    centre = max(returns) if baseline == "max" else statistics.fmean(returns)
    return [each - centre for each in returns]


def _spread(returns: Sequence[float], scale: str) -> float:
    if scale == "none":
        return 1.0
    # Dividing by a spread that is only rounding error would turn it into a full-sized signal.
    if not returns or _is_constant(returns):
        return math.inf
    if scale == "sample_std":
        return statistics.stdev(returns) + 1e-4
    return max(statistics.pstdev(returns), 1e-6)


def _is_constant(returns: Sequence[float]) -> bool:
    return math.isclose(min(returns), max(returns), rel_tol=1e-9, abs_tol=1e-12)


def _joint(trajectory: Trajectory) -> Joint:
    return trajectory.task, trajectory.turn, trajectory.joint
