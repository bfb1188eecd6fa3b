"""How much better each response was than the others to its task."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from rlx.errors import RlxError
from rlx.training.config import TrainerConfig
from rlx.trajectory import Grade, Trajectory


def group_advantages(rewards: Sequence[float], scale: str) -> list[float]:
    # Dividing by a spread that is only rounding error would turn it into a full-sized signal.
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    divisor = 1.0
    if scale == "population_std":
        divisor = statistics.pstdev(rewards)
    elif scale == "sample_std":
        divisor = statistics.stdev(rewards) + 1e-4
    return [(reward - mean) / divisor for reward in rewards]


def select_groups(
    trajectories: Sequence[Trajectory], cfg: TrainerConfig
) -> list[list[tuple[Trajectory, float]]]:
    """The groups to train on, in order of task and sample, with each member's advantage."""
    groups: dict[int, list[tuple[Trajectory, Grade]]] = defaultdict(list)
    for trajectory in sorted(trajectories, key=lambda trajectory: (trajectory.task, trajectory.sample)):
        grade = trajectory.grade
        if grade is None or not math.isfinite(grade.reward):
            raise RlxError(f"A response to task {trajectory.task_id} has no finite reward. Check the reward.")
        # A grader's failure says nothing about the response.
        if grade.verdict != "grader_error" and trajectory.completion.tokens:
            groups[trajectory.task].append((trajectory, grade))
    selected = []
    for group in groups.values():
        members, grades = zip(*group, strict=True)
        accuracy = statistics.fmean(grade.correct for grade in grades)
        advantages = group_advantages([grade.reward for grade in grades], cfg.advantage_scale)
        in_range = cfg.min_group_accuracy <= accuracy <= cfg.max_group_accuracy
        if in_range and (any(advantages) or not cfg.drop_constant_groups):
            selected.append(list(zip(members, advantages, strict=True)))
    return selected


def trained(trajectories: Sequence[Trajectory], cfg: TrainerConfig) -> list[Trajectory]:
    """The very objects whose completions are trained on. A task's part depends on no other task."""
    return [trajectory for group in select_groups(trajectories, cfg) for trajectory, _ in group]
