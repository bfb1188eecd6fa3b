"""The levelled reward: points for defining, parsing, passing tests and working together."""

import json
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from rlx.rewards.code.program import Program
from rlx.rewards.code.structure import Use, is_wrapper, returns_a_value, use_of
from rlx.trajectory import Grade


@dataclass
class AgentFinding:
    """About one agent's function."""

    function: str
    # Defined, and returning a value.
    found: bool
    syntax_error: str | None
    # Of a helper that was found, in a program that parses.
    use: Use | None = None
    discards: list[str] = field(default_factory=list)
    # Of the last agent.
    is_wrapper: bool = False


def examine(program: Program, grade: Grade) -> Grade:
    """Adds a finding for each agent to the detail, as `agents`."""
    *helpers, main = findings = [
        AgentFinding(part.function, returns_a_value(part.pieces, part.function), part.error)
        for part in program.parts
    ]
    # A task may ask for a function that changes its argument and returns nothing.
    main.found = main.found or grade.correct
    if main.found and not any(finding.syntax_error for finding in findings):
        pieces = [piece for part in program.parts for piece in part.pieces]
        for helper in (helper for helper in helpers if helper.found):
            helper.use, helper.discards = use_of(pieces, main.function, helper.function)
        main.is_wrapper = is_wrapper(pieces, main.function, [helper.function for helper in helpers])
    return _with_detail(grade, agents=list(map(asdict, findings)))


def award(grade: Grade, credit: float, bonus_needs_all_tests: bool) -> Grade:
    """The reward of an examined grade, with each of its components. `credit` is what its tests earned."""
    detail = json.loads(grade.detail or "{}")
    *helpers, main = findings = [AgentFinding(**finding) for finding in detail["agents"]]
    parses = main.found and not any(finding.syntax_error for finding in findings)
    points = {"main_defined": 0.6 * main.found, "syntax": 0.5 * parses, "tests": credit * parses}
    if helpers:
        # Several helpers share the points of one, so the range is the same for every team.
        earned = grade.correct if bonus_needs_all_tests else points["tests"] > 0
        called = earned * fmean(helper.use in ("used", "discarded") for helper in helpers)
        discarded = earned * fmean(helper.use == "discarded" for helper in helpers)
        points |= {
            "aux_defined": 0.4 * fmean(helper.found for helper in helpers),
            "aux_called": 0.5 * called,
            "no_wrapper": 0.0 if main.is_wrapper else called,
            "aux_discarded": 0.0 - 0.5 * discarded,
        }
    # Rounded, so that a perfect answer and a shift of -4 or -2.1 make exactly 0.
    total = round(sum(points.values()), 12)
    counts = {
        "tests_passed": detail["passed"],
        "tests_total": detail["total"],
        "timeouts": sum(test["verdict"] == "timeout" for test in detail["tests"]),
    }
    return replace(_with_detail(grade, components=points | {"total": total} | counts), reward=total)


def _with_detail(grade: Grade, **more: Any) -> Grade:
    return replace(grade, detail=json.dumps(json.loads(grade.detail or "{}") | more))
