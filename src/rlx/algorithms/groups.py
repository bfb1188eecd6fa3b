"""Returns over a tree of turns, and the groups that are worth training on."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlx.algorithms.advantages import is_constant
from rlx.algorithms.episodes import as_one
from rlx.algorithms.interfaces import Group
from rlx.errors import RlxError
from rlx.training.config import TrainerConfig
from rlx.trajectory import Grade, Trajectory
from rlx.tree import episodes_of

# The task, the turn, and a joint action's number there.
Joint = tuple[int, int, int]


def form_groups(trajectories: Sequence[Trajectory], cfg: TrainerConfig, agent: int = 0) -> list[Group]:
    """An agent's groups to train on, in order of task, turn, parent and sample."""
    own = [each for each in trajectories if each.agent == agent]
    if own and own[0].ending:
        return _groups_of_episodes(own, cfg)
    returns = joint_returns(own, cfg.discount)
    # By node and sample. Crossed joint actions repeat a completion, once for each that it is part of.
    nodes: dict[tuple[int, int, int | None], dict[int, list[Trajectory]]] = defaultdict(dict)
    for each in sorted(own, key=lambda each: (each.task, each.turn, each.parent, each.sample, each.joint)):
        if each.completion.tokens:
            nodes[each.task, each.turn, each.parent].setdefault(each.sample, []).append(each)

    groups, epoch_rewards = [], []
    for node in nodes.values():
        members, rewards, grades = [], [], []
        for copies in node.values():
            if known := [each for each in copies if _joint(each) in returns]:
                members.append(known[0])
                # In a sum over crossed joint actions, the mean of the others stands in for a missing return.
                rewards.append(len(copies) * statistics.fmean(returns[_joint(each)] for each in known))
                grades.append([each.grade for each in known if each.grade])
        if not members:
            continue
        epoch_rewards += rewards
        accuracy = statistics.fmean(grade.correct for each in grades for grade in each)
        in_range = cfg.min_group_accuracy <= accuracy <= cfg.max_group_accuracy
        if in_range and not (cfg.drop_constant_groups and is_constant(rewards)):
            groups.append(_group(members, rewards, grades))
    kept = [reward for group in groups for reward in group.rewards]
    return [replace(group, epoch_rewards=epoch_rewards, trained_rewards=kept) for group in groups]


def _groups_of_episodes(turns: Sequence[Trajectory], cfg: TrainerConfig) -> list[Group]:
    """A group's lists have an entry for each episode, and its members are all their turns."""
    episodes = {_joint(each[0]): each for each in episodes_of(turns)}
    groups = form_groups([replace(as_one(each), ending=None) for each in episodes.values()], cfg)
    return [
        replace(group, members=[turn for first in group.members for turn in episodes[_joint(first)]])
        for group in groups
    ]


def trained(trajectories: Sequence[Trajectory], cfg: TrainerConfig) -> list[Trajectory]:
    """The very objects whose completions are trained on. A task's part depends on no other task."""
    agents = sorted({each.agent for each in trajectories})
    return [
        each for agent in agents for group in form_groups(trajectories, cfg, agent) for each in group.members
    ]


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


def _group(members: list[Trajectory], rewards: list[float], grades: Sequence[Sequence[Grade]]) -> Group:
    return Group(
        rewards=rewards,
        correct=[any(grade.correct for grade in own) for own in grades],
        components=[_mean_components(own) for own in grades],
        completions=[each.completion for each in members],
        texts=[each.text for each in members],
        members=members,
    )


def _mean_components(grades: Sequence[Grade]) -> dict[str, float]:
    means: dict[str, float] = defaultdict(float)
    for grade in grades:
        for name, value in grade.components.items():
            means[name] += value / len(grades)
    return dict(means)


def _joint(trajectory: Trajectory) -> Joint:
    return trajectory.task, trajectory.turn, trajectory.joint
