"""Short ways to build tasks and attempts, and to watch the processes that a test started."""

import json
import textwrap
import time
from dataclasses import replace

from rlx.data.task import CodeTests, Task
from rlx.rewards.attempt import Member
from rlx.rewards.config import RewardConfig
from rlx.rewards.grader import Attempt, Grader
from rlx.rewards.sources import read_sources
from rlx.rewards.stopwatch import has_ended


def attempt(text, *, kind="text", truncated=False, **task):
    task = Task(**{"id": 0, "kind": kind, "messages": [], **task})
    return Attempt(task, "the prompt", text, [1, 2], [3], truncated)


def program(text, **tests):
    kind = "stdio" if "inputs" in tests else "function"
    return attempt(text, kind=kind, tests=CodeTests(**tests))


def with_team(last, **helpers):
    """`last` as the attempt of `main`, after each helper's text."""
    texts = {**helpers, "main": last.text}
    return replace(
        last, team=tuple(Member(name, f"to {name}", text, [1], [2]) for name, text in texts.items())
    )


def per_test(grade, field="verdict"):
    return [test.get(field) for test in json.loads(grade.detail)["tests"]]


def user_reward(folder, source, **settings):
    path = folder / "mine.py"
    path.write_text(textwrap.dedent(source))
    return RewardConfig(name="python", function=f"{path}:reward", **settings)


def grade_with(cfg, *attempts, **options):
    with Grader(cfg, read_sources(cfg), **options) as grader:
        return grader.grade(attempts)


def descendants(pid):
    """Generation by generation: a grader's workers, their spawners, and then the confined processes."""
    found, generation = [], [pid]
    while generation := [child for parent in generation for child in _children(parent)]:
        found.append(generation)
    return found


def _children(pid):
    try:
        with open(f"/proc/{pid}/task/{pid}/children") as file:  # noqa: PTH123
            return [child for child in map(int, file.read().split()) if not has_ended(child)]
    except (FileNotFoundError, ProcessLookupError):
        return []


def eventually(condition):
    give_up = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return value
