"""From a completion and a task's tests to a grade."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import CodeType

from rlx.data.task import CodeTests
from rlx.rewards.attempt import Attempt
from rlx.rewards.code.checkers import refuse_lax_checker
from rlx.rewards.code.levels import award, examine
from rlx.rewards.code.outputs import OutputRule, compile_checker
from rlx.rewards.code.program import join, keep_to_roles
from rlx.rewards.code.running import Killed, PastDeadline, ProgramRun, Result
from rlx.rewards.code.structure import defines
from rlx.rewards.code.suite import Suite, build_suite
from rlx.rewards.config import RewardConfig
from rlx.rewards.sandbox.sandbox import Sandbox, SandboxLost
from rlx.trajectory import Grade

_SHOWN_CHARACTERS = 300
_LEVEL_TIMEOUTS = 3


def grade_code(
    attempt: Attempt,
    cfg: RewardConfig,
    sandbox: Sandbox,
    *,
    by_level: bool,
    checker: tuple[CodeType, ...] = (),
) -> Grade:
    """`by_level` chooses `code_levels` over `code`. `checker` is for tasks that have none of their own."""
    tests = attempt.task.tests
    if tests is None or (by_level and tests.inputs):
        raise ValueError(f"the task has no tests{' of a function' if by_level else ''}")
    rule = OutputRule(
        cfg.float_tolerance if tests.tolerance is None else tests.tolerance,
        cfg.ignore_case if tests.ignore_case is None else tests.ignore_case,
        compile_checker(tests.checker) if tests.checker else checker,
    )
    suite = None if tests.inputs else build_suite(tests, attempt.task.prefix, rule.tolerance)
    program = keep_to_roles(join(attempt, suite)) if by_level else join(attempt, suite)
    if attempt.revealed is not None:
        suite = suite and suite.only(attempt.revealed)
        tests = replace(tests, inputs=tests.inputs[attempt.revealed], outputs=tests.outputs[attempt.revealed])
    labels = [test.source for test in suite.tests] if suite else tests.inputs
    main = program.parts[-1]
    has_answer = defines(main.pieces, main.function) if by_level else any(p.pieces for p in program.parts)
    results, in_time = list[Result](), True
    if error := next((part.error for part in program.parts if part.error), None):
        results = [Result("error", error)] * len(labels)
    elif has_answer:
        # Without partial credit one time-out settles the reward, and the other tests would take as long.
        timeouts = _LEVEL_TIMEOUTS if by_level else len(labels) if cfg.partial_credit else 1
        run = partial(_run, program.compiled(tests), tests, suite, rule, cfg, sandbox, timeouts)
        try:
            results, in_time = run(repeat=False)
        except (Killed, SandboxLost):
            sandbox.restart()
            results, in_time = run(repeat=True)

    passed = sum(result.verdict == "passed" for result in results)
    credit = _credit(results, len(labels), attempt.unpaid)
    share = credit if cfg.partial_credit else float(passed == len(labels))
    failures = (result.verdict for result in results if result.verdict != "passed")
    grade = Grade(
        reward=share if in_time else 0.0,
        correct=passed == len(labels),
        verdict="no_answer" if not results else next(failures, "passed") if in_time else "timeout",
        answer="\n".join(program.pieces) if results else None,
        detail=json.dumps(
            {"passed": passed, "total": len(labels), "tests": _records(labels, results, sandbox)}
        ),
    )
    if by_level:
        return award(examine(program, grade), credit, cfg.bonus_needs_all_tests)
    return examine(program, grade) if suite and attempt.revealed is not None else grade


def _credit(results: Sequence[Result], total: int, unpaid: slice | None) -> float:
    """The fraction passed. An unpaid test counts only once all pass, or if there is no other kind."""
    passed = {number for number, result in enumerate(results) if result.verdict == "passed"}
    if unpaid is not None and len(passed) < total and len(range(total)[unpaid]) < total:
        passed.difference_update(range(total)[unpaid])
    return len(passed) / total


def _run(
    program: Sequence[CodeType],
    tests: CodeTests,
    suite: Suite | None,
    rule: OutputRule,
    cfg: RewardConfig,
    sandbox: Sandbox,
    timeouts: int,
    *,
    repeat: bool,
) -> tuple[list[Result], bool]:
    """The results, up to that many time-outs, and whether they came within the deadline."""
    run = ProgramRun(sandbox, tests.time_limit or cfg.sandbox.test_seconds, cfg.deadline, repeat=repeat)
    if rule.checker and tests.inputs:
        # With a clock of its own, since this is not the program's time.
        trial = ProgramRun(sandbox, tests.time_limit or cfg.sandbox.test_seconds, math.inf, repeat=repeat)
        refuse_lax_checker(rule.checker, tests, trial.script)
    cases = list(zip(tests.inputs, tests.outputs, strict=True))
    outcomes = (
        run.function_tests(program, suite)
        if suite
        else (run.stdio_test(program, *case, rule) for case in cases)
    )
    results = []
    with closing(outcomes):
        try:
            for result in outcomes:
                results.append(result)
                timeouts -= result.verdict == "timeout"
                if timeouts == 0:
                    break
        except PastDeadline:
            return [*results, Result("timeout", f"the tests took more than {cfg.deadline:g} s in all")], False
    return results, True


def _records(labels: Sequence[str], results: Sequence[Result], sandbox: Sandbox) -> list[dict[str, str]]:
    records = [{"test": label[:_SHOWN_CHARACTERS], "verdict": "not_run"} for label in labels]
    for record, result in zip(records, results, strict=False):
        record["verdict"] = result.verdict
        if result.error is not None:
            # The same program gets the same record, wherever it ran.
            error = result.error.replace(str(sandbox.scratch), "/scratch")
            record["error"] = re.sub(r" at 0x[0-9a-f]+", "", error)[:_SHOWN_CHARACTERS]
    return records
