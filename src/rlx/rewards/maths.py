"""The maths reward: the last boxed answer against the task's, by math-verify with its near misses closed."""

import logging
import re
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from math_verify.grader import is_equation, take_first_relation, take_last_relation

from rlx.trajectory import Grade

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_LATEX = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
_BASE = re.compile(r"(?<=[0-9A-F])\}?_\s*\{?\s*(\d+)\s*\}?$")

# It warns that its own time limits are off. They go by the wall clock, and the worker has a deadline.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def grade_math(text: str, expected: str) -> Grade:
    if not expected.strip():
        raise ValueError("the task's answer is empty")
    answer = last_boxed(text)
    if not answer:
        return Grade(reward=0.0, correct=False, verdict="no_answer")
    correct = is_equivalent(answer, last_boxed(expected) or expected)
    return Grade(
        reward=float(correct), correct=correct, verdict="passed" if correct else "wrong", answer=answer
    )


def last_boxed(text: str) -> str | None:
    """None also when the last box is cut off: an earlier one was not the final answer."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    rest = text[boxes[-1].end() :]
    if not rest.startswith("{"):
        bare = re.match(r"-?\d+(?:\.\d+)?", rest)
        return bare[0] if bare else None
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[1 : token.start()].strip()
    return None


def is_equivalent(answer: str, expected: str) -> bool:
    answer, expected = _tidy(answer), _tidy(expected)
    if answer == expected:
        return True
    # The parser drops the base of 204_5.
    bases = [_BASE.search(side) for side in (answer, expected)]
    if bases[0] and bases[1] and bases[0][1] != bases[1][1]:
        return False
    given, wanted = _parse(answer), _parse(expected)
    if given is None or wanted is None:
        return False
    if is_equation(given) != is_equation(wanted) and not any(map(_is_named_value, (given, wanted))):
        return False
    # math-verify's tolerances are absolute, which makes all tiny numbers equal.
    zeros = max(_leading_zeros(given), _leading_zeros(wanted))
    return math_verify.verify(
        wanted, given, float_rounding=6 + zeros, numeric_precision=15 + 2 * zeros, timeout_seconds=None
    )


def _tidy(latex: str) -> str:
    return " ".join(re.sub(r"(?<!\\)\$", "", latex).split())


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """The whole text as one expression. Left to search, math-verify would settle for a part of it."""
    found = math_verify.parse(
        f"\\boxed{{{latex}}}",
        _LATEX,
        fallback_mode="first_match",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _is_named_value(expression: Any) -> bool:
    """`x = 5` and `f(x) = 2x` only label an answer, unlike `y = 2x + 3` or `x + y = 0`."""
    if not is_equation(expression):
        return False
    name, value = take_first_relation(expression).lhs, take_last_relation(expression).rhs
    if isinstance(name, sympy.core.function.AppliedUndef):
        return True
    parts = name.args if isinstance(name, (sympy.Tuple, sympy.Interval)) else [name]
    return any(part.is_Symbol for part in parts) and not value.free_symbols


def _leading_zeros(expression: Any) -> int:
    """After the decimal point, of the smallest number in it."""
    if isinstance(expression, sympy.MatrixBase):
        return max(map(_leading_zeros, expression), default=0)
    if not isinstance(expression, sympy.Basic):
        return 0
    zeros = max(map(_leading_zeros, expression.args), default=0)
    if isinstance(expression, (sympy.Number, sympy.Pow, sympy.exp)) and expression.is_number:
        size = abs(expression.evalf(3))
        if size.is_Float and 0 < size < 1:
            zeros = max(zeros, int(-sympy.log(size) / 2.302585))
    return min(zeros, 1000)
