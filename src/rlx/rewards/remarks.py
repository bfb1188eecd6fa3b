"""The wording of feedback. It is given only the results of tests that may be revealed."""

import json
from collections.abc import Iterator
from typing import Any

from rlx.rewards.attempt import Attempt
from rlx.rewards.feedback import FeedbackConfig, message
from rlx.trajectory import Grade

Detail = dict[str, Any]

_SHOWN_DISCARDS = 2


def messages(attempt: Attempt, mode: str, grade: Grade, cfg: FeedbackConfig) -> list[str]:
    """One for each agent, in the team's order."""
    agents = range(len(attempt.completions))
    subject = "answer" if attempt.task.tests is None else "code"
    request = f"Check your {subject}, and write it again in full, corrected if need be."
    # After a grader's error nothing is known of the answer.
    if mode == "plain" or grade.verdict == "grader_error":
        return [request for _ in agents]
    if mode == "passed":
        return [message(_one_bit(attempt, grade), request, cfg) for _ in agents]
    detail = json.loads(grade.detail or "{}")
    in_full = mode == "level_feedback"
    return [message("\n".join(_by_level(detail, agent, in_full)), request, cfg) for agent in agents]


def _one_bit(attempt: Attempt, grade: Grade) -> str:
    whose = "Your team's" if attempt.team else "Your"
    if attempt.revealed is None:
        return f"{whose} answer was {'correct' if grade.correct else 'not correct'}."
    return f"{whose} code {'passed' if grade.correct else 'did not pass'} the visible tests."


def _by_level(detail: Detail, agent: int, in_full: bool) -> Iterator[str]:
    """Failing tests come last, since a long message loses its end."""
    findings = detail["agents"]
    for finding in findings if in_full else [findings[agent]]:
        state = "is defined" if finding["found"] else "is missing, or returns no value"
        yield f"`{finding['function']}` {state}."
    errors = {number: each["syntax_error"] for number, each in enumerate(findings) if each["syntax_error"]}
    if not errors:
        yield "The syntax is valid."
    elif not in_full:
        yield "Your syntax is not valid." if agent in errors else "A teammate's syntax is not valid."
    else:
        for number, error in errors.items():
            yield f"In your code: {error}" if number == agent else f"In a teammate's code: {error}"
    failed = [test for test in detail["tests"] if test["verdict"] not in ("passed", "not_run")]
    was_run = not errors and (failed or detail["passed"])
    yield f"Visible tests passed: {detail['passed']} of {detail['total']}." if was_run else "No test was run."
    if agent == len(findings) - 1:
        yield from _on_teamwork(findings, in_full)
    for test in failed if in_full and was_run else []:
        yield f"Failed: {test['test']}\n  {test.get('error', test['verdict'])}"


def _on_teamwork(findings: list[Detail], in_full: bool) -> Iterator[str]:
    *helpers, main = findings
    for helper in helpers:
        name = f"`{helper['function']}`"
        if helper["use"] == "uncalled":
            yield f"You do not call {name}."
        elif helper["use"] == "used":
            yield f"You use the result of {name}."
        elif helper["use"] == "discarded":
            calls = "; ".join(helper["discards"][:_SHOWN_DISCARDS])
            yield f"You discard the result of {name}" + (f": {calls}" if in_full else ".")
    if in_full and main["is_wrapper"] and any(helper["use"] == "used" for helper in helpers):
        yield f"`{main['function']}` only wraps a helper. Do part of the work in it."
