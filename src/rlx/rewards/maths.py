"""The maths reward: the last boxed answer against the task's, by math-verify with its near misses closed."""

import logging
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unicodedata import normalize

import math_verify
import sympy
from math_verify.grader import is_equation, take_first_relation, take_last_relation

from rlx.trajectory import Grade

_DEFAULTS = math_verify.LatexExtractionConfig().normalization_config
# Its removal of units reads 2m as 2, and drops a second guess made in \text{}.
_LATEX = math_verify.LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(_DEFAULTS, units=False)
)

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_TEXT = r"\\(?:text(?:bf|rm|it|normal)?|mbox|mathrm) ?"
# After a number: words in \text{}, or bare ones that cannot be a product of variables.
_UNIT = re.compile(
    rf"(?<=[\w}})])(?: ?\\[ ,;] ?|[~ ])?{_TEXT}\{{[a-zA-Z ./]+(?:\^\d)?\}}(?:\^\{{?\d\}}?)?$"
    r"|(?<=\d) (?:[ckm]m|[km]g|ft|[a-zA-Z]{4,})(?: [a-zA-Z]+)*(?:\^\d)?$"
)
_NOT_UNITS = re.compile(
    r"\b(or|is|not|maybe|i|e|pi|[ap]\.?m|squared|cubed|dozen|half|(third|fourth|fifth|tenth)s"
    r"|hundreds?|thousands?|(m|b|tr)illions?)\b",
    re.I,
)
# Abbreviations that are not the start of their word, or would be the start of several.
_UNIT_NAMES = {
    **{"m": "met", "cm": "centimet", "mm": "millimet", "km": "kilomet", "kph": "kilomet"},
    **{"kg": "kilogram", "mg": "milligram", "lb": "pound", "oz": "ounce", "ml": "millilit"},
    **{"ft": "feet", "foot": "feet", "yd": "yard", "mi": "mile", "mph": "mile", "hr": "hour"},
    **{"usd": "dollar", "person": "people"},
}
_SPELLINGS = [
    (r"(?<!\\)\$|[€£]", ""),
    (r"(?<!\\)\\(?:[ ,;]|q?quad\b)|~|\s", " "),
    (r" +", " "),
    (r"(?<=\d) (?=\d{3}\b(?!/))", ""),
    (r"^ ?(-?\d+) (\d+)/(\d+) ?$", r"\1\\frac{\2}{\3}"),
    (r"√(\d+)", r"\\sqrt{\1}"),
    (r"°", r"^\\circ "),
]
# A date or a version, which the parser would subtract or divide.
_DATE = re.compile(r"\d+([-/.])\d+\1\d+")
_PERCENT = re.compile(rf" ?(?:\\?%|{_TEXT}\{{ ?(?:percent|\\%)\}})$")
_BASE = re.compile(r"(?<=[0-9A-F])\}?_ ?\{? ?(\d+) ?\}?$")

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
    if answer == expected or (_same_text(answer, expected) and _is_text(answer, expected)):
        return True
    pairs = [(one, other) for one in _readings(answer, expected) for other in _readings(expected, answer)]
    return any(_same_text(*pair) if _must_match_as_text(*pair) else _same_value(*pair) for pair in pairs)


def _tidy(latex: str) -> str:
    for pattern, replacement in _SPELLINGS:
        latex = re.sub(pattern, replacement, latex)
    if re.fullmatch(r"[-+\d() ]+", latex):
        # The parser takes 2(3) for a mixed number, and adds.
        latex = re.sub(r"(?<=[\d)]) ?\(", r" \\cdot (", latex)
    return latex.strip().removesuffix(".")


def _readings(latex: str, other: str) -> list[str]:
    """Without its unit. Against a plain number, 50% may be 50 or 0.5, and 2e-3 may be 0.002."""
    if _PERCENT.search(latex):
        number = _PERCENT.sub("", latex)
        return [number] if _PERCENT.search(other) else [number, rf"\frac{{{number}}}{{100}}"]
    if scientific := re.fullmatch(r"(-?\d+(?:\.\d+)?)[eE]([-+]?\d+)", latex):
        return [rf"{scientific[1]} \cdot 10^{{{scientific[2]}}}", latex]
    unit, other_unit = _unit(latex), _unit(other)
    clash = unit and other_unit and not _share_a_word(unit, other_unit)
    return [] if clash else [latex.removesuffix(unit).strip()]


def _share_a_word(*units: str) -> bool:
    """Tells "mm" from "m" and "left" from "right", yet lets "ft" be "feet" and "min" be "minutes"."""
    words = (
        re.findall(r"\b(?!(?:sq|square|cubic|per)\b)([a-z]+?)(?:y|ies|s)?\b", _plain(unit)) for unit in units
    )
    ours, theirs = ([_UNIT_NAMES.get(word, word) for word in each] or [""] for each in words)
    return any(one.startswith(other) or other.startswith(one) for one in ours for other in theirs)


def _unit(latex: str) -> str:
    unit = _UNIT.search(latex)
    follows_a_number = unit and re.search(r"\d|\\pi", latex[: unit.start()])
    return unit[0] if unit and follows_a_number and not _NOT_UNITS.search(unit[0]) else ""


def _must_match_as_text(*sides: str) -> bool:
    """To the parser, "seat" and "east" are one product, 12:30 and 2:5 one ratio, and "1 2" is 3."""
    words = all(re.fullmatch(r"(?:[^\W\d_]|[-'.,& ])+", _plain(side)) for side in sides) and any(
        map(_has_a_word, sides)
    )
    dates = any(_DATE.fullmatch(_plain(side)) for side in sides)
    times = all(":" in side for side in sides) and any(re.match(r"\d+:\d\d", side) for side in sides)
    return words or dates or times or any(re.fullmatch(r"[\d.]+( [\d.]+)+", side) for side in sides)


def _has_a_word(latex: str) -> bool:
    """Neighbours in the alphabet, such as `ba` or `xyz`, are a product. `no` is not."""
    latex = re.sub(rf"{_TEXT}\{{ ?(?:and|or) ?\}}", ",", latex)
    if re.search(_TEXT, latex) and "," not in latex:
        return True
    runs = re.findall(r"[^\W\d_]{2,}", _plain(latex))
    return any(len(run) > 3 or "o" in run or ord(max(run)) - ord(min(run)) > 2 for run in runs)


def _is_text(*sides: str) -> bool:
    """Whether braces and letter case make no difference to them."""
    return any(map(_has_a_word, sides)) and not any(re.search(r"[\\^_]", _plain(side)) for side in sides)


def _same_text(answer: str, expected: str) -> bool:
    return _plain(answer) == _plain(expected)


def _plain(latex: str) -> str:
    words = re.sub(rf"{_TEXT}|[{{}}]", " ", normalize("NFC", latex)).replace("\\&", "&").lower().split()
    return " ".join(words).removesuffix(".")


def _same_value(answer: str, expected: str) -> bool:
    # The parser drops the base of 204_5.
    bases = [_BASE.search(side) for side in (answer, expected)]
    if bases[0] and bases[1] and bases[0][1] != bases[1][1]:
        return False
    given, wanted = _parse(answer), _parse(expected)
    if given is None or wanted is None or _is_equation_against_value(given, wanted):
        return False
    return _is_close(given, wanted) and _same_repeats(given, wanted)


def _is_close(given: Any, wanted: Any) -> bool:
    # math-verify's tolerances are absolute, which makes all tiny numbers equal.
    zeros = max(_leading_zeros(given), _leading_zeros(wanted))
    close = math_verify.verify(
        wanted, given, float_rounding=6 + zeros, numeric_precision=15 + 2 * zeros, timeout_seconds=None
    )
    return close and not _exact_numbers_differ(given, wanted)


def _same_repeats(*sides: Any) -> bool:
    """The parser makes a set of a list, so that 1, 1, 2 would be 1, 2."""
    values = [side.args[-1] if isinstance(side, (sympy.Eq, sympy.Contains)) else side for side in sides]
    if any(isinstance(value, (sympy.Tuple, sympy.Interval, sympy.MatrixBase)) for value in values):
        return True
    given, wanted = (list(getattr(value, "_unsorted_args", [value])) for value in values)
    if all(items.count(item) == 1 for items in (given, wanted) for item in items):
        return True
    return len(given) == len(wanted) and all(
        sum(_is_close(item, each) for item in given) >= wanted.count(each) for each in wanted
    )


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """All of it as one expression, or else as a string. Left to search, math-verify settles for a part."""
    found = math_verify.parse(
        f"\\boxed{{{latex}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None
    )
    return found[0] if found else None


def _is_equation_against_value(*sides: Any) -> bool:
    one, other = (
        list(filter(is_equation, side.args if isinstance(side, sympy.FiniteSet) else [side]))
        for side in sides
    )
    return bool(one) != bool(other) and not all(map(_is_named_value, one + other))


def _is_named_value(equation: Any) -> bool:
    """`x = 5` and `f(x) = 2x` only label an answer, unlike `y = 2x + 3` or `x + y = 0`."""
    name, value = take_first_relation(equation).lhs, take_last_relation(equation).rhs
    if isinstance(name, sympy.core.function.AppliedUndef):
        return True
    parts = name.args if isinstance(name, (sympy.Tuple, sympy.Interval)) else [name]
    return any(part.is_Symbol for part in parts) and not value.free_symbols


def _exact_numbers_differ(*sides: Any) -> bool:
    """Only a decimal may be a rounded answer."""
    if not all(
        isinstance(side, sympy.Expr) and side.is_number and not side.has(sympy.Float) for side in sides
    ):
        return False
    try:
        difference = (sides[0] - sides[1]).evalf(strict=True)
    except sympy.PrecisionExhausted:
        return False
    return bool(difference.is_Float and difference != 0)


def _leading_zeros(expression: Any) -> int:
    """After the decimal point, of the smallest number in it."""
    if isinstance(expression, sympy.MatrixBase):
        return max(map(_leading_zeros, expression), default=0)
    if not isinstance(expression, sympy.Basic):
        return 0
    zeros = max(map(_leading_zeros, expression.args), default=0)
    if isinstance(expression, (sympy.Number, sympy.Pow, sympy.exp)) and expression.is_number:
        try:
            size = abs(expression.evalf(3))
        except (ArithmeticError, ValueError, TypeError):
            # Not a number after all, such as a tower of powers. The comparison itself decides.
            return zeros
        if size.is_Float and 0 < size < 1:
            zeros = max(zeros, int(-sympy.log(size) / 2.302585))
    return min(zeros, 1000)
