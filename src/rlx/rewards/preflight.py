"""Finds out, before anything is submitted, whether the reward can grade the tasks."""

import json
from collections.abc import Mapping
from dataclasses import replace

from rlx.data.task import GYM, PUZZLES, CodeTests, Kind, Task
from rlx.errors import RlxError
from rlx.rewards.config import RUN_TESTS, RewardConfig
from rlx.rewards.feedback import LEVEL_MODES, FeedbackConfig, check_fit
from rlx.rewards.grader import Attempt, Grader, reward_for

_NEEDS = {"code": "tests", "code_levels": "tests", "math": "answer", "exact": "answer"}
# These load shared libraries, which some installations keep in unusual places.
_PROBE = "import decimal, hashlib, numpy\ndef double(x):\n    return numpy.int64(2) * x"


def preflight(
    cfg: RewardConfig,
    sources: Mapping[str, str],
    kinds: set[Kind],
    fields: set[str],
    feedback: FeedbackConfig | None = None,
) -> list[str]:
    """`fields` holds "answer" and "tests" if every task has them. Returns lines to show."""
    check_fields(cfg, kinds, fields)
    if feedback:
        check_fit(feedback, kinds)
    feedback_runs_tests = feedback is not None and feedback.mode in LEVEL_MODES
    if feedback_runs_tests and "tests" not in fields:
        raise RlxError(
            "This feedback.mode needs each task's tests, but some have none. Choose passed or plain."
        )
    terms = cfg.terms()
    if not all(term.is_built_in for term in terms):
        # Loading a built-in reward proves nothing, and math-verify is slow to import.
        with Grader(cfg, sources, workers=1) as grader:
            grader.load_functions()
    if feedback_runs_tests or {reward_for(term, kind) for term in terms for kind in kinds} & {
        *RUN_TESTS,
        GYM,
    }:
        return _try_the_sandbox(cfg)
    return []


def check_fields(cfg: RewardConfig, kinds: set[Kind], fields: set[str]) -> None:
    for term in cfg.terms():
        if term.reward == "code_levels" and (unfit := kinds - {"function"}):
            raise RlxError(
                f"The code_levels reward is for function tasks, but the data has {min(unfit)} tasks. "
                "Choose reward=auto, or a dataset such as humaneval or mbpp."
            )
        if term.reward == "puzzle" and (others := kinds - {*PUZZLES}):
            raise RlxError(
                f"The puzzle reward is for Countdown and Sudoku, but the data has {min(others)} tasks. "
                "Choose reward=auto."
            )
        if term.reward == GYM and (others := kinds - {GYM}):
            raise RlxError(f"The {GYM} reward cannot grade {min(others)} tasks. Choose reward=auto.")
        rewards = {reward_for(term, kind) for kind in kinds}
        needs = {_NEEDS[reward] for reward in rewards if reward in _NEEDS}
        # In a mixture of code and other tasks no field is common to all, and each kind has its own.
        if len(needs) == 1 and not needs <= fields:
            field = needs.pop()
            raise RlxError(
                f"The {' and '.join(sorted(rewards))} reward needs each task's {field}, but some tasks have "
                f"none. Name the column with dataset.columns.{field}=NAME, or choose another reward, such as "
                "your own with reward=python reward.function=FILE.py:NAME."
            )


def _try_the_sandbox(cfg: RewardConfig) -> list[str]:
    task = Task(id=0, kind="function", messages=[], tests=CodeTests(asserts=["assert double(2) == 4"]))
    sandbox = replace(cfg.sandbox, test_seconds=60)
    with Grader(RewardConfig(name="code", deadline=60, sandbox=sandbox), {}, workers=1) as grader:
        (grade,) = grader.grade([Attempt(task, "", _PROBE, [], [], False)])
    if not grade.correct:
        detail = json.loads(grade.detail or "{}")
        error = detail.get("tests", [detail])[0]["error"]
        raise RlxError(
            f"A correct program that imports numpy fails in the sandbox: {error}. "
            "If a library is missing, add its folder to reward.sandbox.readable. "
            "If memory is short, raise reward.sandbox.memory_mb."
        )
    return grader.notes
