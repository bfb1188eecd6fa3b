"""From a completion and a task's tests to a grade."""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from types import CodeType

from rlx.data.task import CodeTests
from rlx.rewards.code.extraction import COMPILE_ERRORS, compile_source, extract_program
from rlx.rewards.code.running import Killed, PastDeadline, Result, Run
from rlx.rewards.code.suite import Suite, build_suite
from rlx.rewards.config import RewardConfig
from rlx.rewards.sandbox.channel import describe
from rlx.rewards.sandbox.sandbox import Sandbox, SandboxLost
from rlx.trajectory import Grade

_SHOWN_CHARACTERS = 300


def grade_code(text: str, prefix: str, tests: CodeTests, cfg: RewardConfig, sandbox: Sandbox) -> Grade:
    """`text` begins with the task's `prefix`."""
    suite = None if tests.inputs else build_suite(tests, prefix)
    pieces = extract_program(text, suite.subjects if suite else (), tests.starter)
    if not pieces:
        return Grade(reward=0.0, correct=False, verdict="no_answer")
    labels = [test.source for test in suite.tests] if suite else tests.inputs
    try:
        program = [compile_source(piece) for piece in pieces]
    except COMPILE_ERRORS as error:
        results, in_time = [Result("error", describe(error))] * len(labels), True
    else:
        try:
            results, in_time = _run(program, tests, suite, cfg, sandbox, repeat=False)
        except (Killed, SandboxLost):
            sandbox.restart()
            results, in_time = _run(program, tests, suite, cfg, sandbox, repeat=True)

    passed = sum(result.verdict == "passed" for result in results)
    share = passed / len(labels) if cfg.partial_credit else float(passed == len(labels))
    failures = (result.verdict for result in results if result.verdict != "passed")
    return Grade(
        reward=share if in_time else 0.0,
        correct=passed == len(labels),
        verdict=next(failures, "passed") if in_time else "timeout",
        answer="\n".join(pieces),
        detail=json.dumps(
            {"passed": passed, "total": len(labels), "tests": _records(labels, results, sandbox)}
        ),
    )


def _run(
    program: Sequence[CodeType],
    tests: CodeTests,
    suite: Suite | None,
    cfg: RewardConfig,
    sandbox: Sandbox,
    *,
    repeat: bool,
) -> tuple[list[Result], bool]:
    """The results of the tests that were run, and whether that was within the deadline."""
    run = Run(sandbox, tests.time_limit or cfg.sandbox.test_seconds, cfg.deadline, repeat=repeat)
    cases = list(zip(tests.inputs, tests.outputs, strict=True))
    outcomes = (
        run.function_tests(program, suite) if suite else (run.stdio_test(program, *case) for case in cases)
    )
    results = []
    with closing(outcomes):
        try:
            for result in outcomes:
                results.append(result)
                # The reward is settled, and the other tests would probably take as long.
                if result.verdict == "timeout" and not cfg.partial_credit:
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
