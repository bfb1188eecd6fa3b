"""Gives each joint action its reward. Imports no torch."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

from rlx.data.task import Task
from rlx.rewards.attempt import Attempt, Member
from rlx.rewards.grader import Grader
from rlx.rewards.total import detail_of
from rlx.trajectory import Grade, TaskKey, Trajectory
from rlx.tree import Action


def grade_actions(
    actions: Sequence[Action],
    tasks: Mapping[TaskKey, Task],
    agents: Sequence[str],
    grader: Grader,
    epoch: int,
) -> list[Grade]:
    """Returns each action's grade, which its trajectories now hold too. `agents` are the agents' names."""
    grades = grader.grade(attempts_of(actions, tasks, agents, epoch))
    for action, grade in zip(actions, grades, strict=True):
        for item in action:
            item.grade = grade
    return grades


def grade_last_replies(
    episodes: Sequence[list[Trajectory]], tasks: Mapping[TaskKey, Task], grader: Grader, epoch: int
) -> list[Grade]:
    """Adds the reward's grade to each episode's last step, and makes its verdict the episode's."""
    attempts = [
        # Only the task's own prompt begins a reply.
        each if each.prompt.endswith(each.task.prefix) else replace(each, task=replace(each.task, prefix=""))
        for each in attempts_of([episode[-1:] for episode in episodes], tasks, [""], epoch)
    ]
    grades = grader.grade(map(_with_environment, attempts, episodes))
    for episode, grade in zip(episodes, grades, strict=True):
        for item in episode:
            assert item.grade
            item.grade = replace(item.grade, correct=grade.correct, verdict=grade.verdict)
        step = episode[-1].grade
        assert step
        detail = detail_of(step) | detail_of(grade) | {"components": step.components | grade.components}
        episode[-1].grade = replace(grade, reward=step.reward + grade.reward, detail=json.dumps(detail))
    return grades


def _with_environment(attempt: Attempt, episode: list[Trajectory]) -> Attempt:
    """A reward written for TRL reads `environments`, which it gets as it does a column."""
    assert episode[-1].grade
    if (state := detail_of(episode[-1].grade).get("environment")) is None:
        return attempt
    copy = SimpleNamespace(**{name: ast.literal_eval(text) for name, text in state.items()})
    row = attempt.task.row | {"environments": copy}
    return replace(attempt, task=replace(attempt.task, row=row))


def attempts_of(
    actions: Sequence[Action], tasks: Mapping[TaskKey, Task], agents: Sequence[str], epoch: int = 0
) -> list[Attempt]:
    def attempt(action: Action) -> Attempt:
        team = [
            Member(name, item.prompt, item.text, item.prompt_ids, item.completion.tokens)
            for name, item in zip(agents, action, strict=True)
        ]
        last = action[-1]
        return Attempt(
            task=tasks[last.task_key],
            prompt=last.prompt,
            text=last.text,
            prompt_ids=last.prompt_ids,
            completion_ids=last.completion.tokens,
            truncated=any(item.completion.stop_reason == "length" for item in action),
            team=tuple(team) if len(team) > 1 else (),
            epoch=epoch,
            turn=last.turn,
        )

    return [attempt(action) for action in actions]
