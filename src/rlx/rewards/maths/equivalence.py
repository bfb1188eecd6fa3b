"""Whether two answers say the same: by their structure where they have one, and else by their value."""

import re
from decimal import Decimal
from functools import partial

from rlx.rewards.maths.chains import contradicts_itself
from rlx.rewards.maths.labels import is_constant, label_key, split_label
from rlx.rewards.maths.latex import TEXT, split, tidy
from rlx.rewards.maths.notation import must_match_as_symbols, same_symbols
from rlx.rewards.maths.ranges import same_range
from rlx.rewards.maths.structures import Same, same_matrix, same_named_values, same_parts, same_sets
from rlx.rewards.maths.units import split_unit, units_differ
from rlx.rewards.maths.values import same_value
from rlx.rewards.maths.words import must_match_as_text, same_text, same_words

_PERCENT = re.compile(rf" ?(?:\\?%|{TEXT}\{{ ?(?:percent|\\%)\}}|\(\\?%\))$")
_INTEGER = re.compile(r"-?[0-9]+")


def is_equivalent(answer: str, expected: str, tolerance: float | None = None) -> bool:
    """`tolerance` is the absolute error allowed in a number."""
    if not tolerance and _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(expected):
        return Decimal(answer) == Decimal(expected)
    answer, expected = tidy(answer), tidy(expected)
    if answer == expected or (same_words(answer, expected) and not units_differ(answer, expected)):
        return True
    if contradicts_itself(answer):
        return False
    same = partial(is_equivalent, tolerance=tolerance)
    for rule in (same_sets, same_named_values, _same_labelled, same_matrix):
        if (verdict := rule(answer, expected, same)) is not None:
            return verdict
    if (verdict := same_range(answer, expected, tolerance)) is not None:
        return verdict
    if not units_differ(answer, expected) and any(
        _same_whole(one, other, tolerance)
        for one in _readings(answer, expected)
        for other in _readings(expected, answer)
    ):
        return True
    return not must_match_as_text(answer, expected) and same_parts(answer, expected, same)


def _same_whole(answer: str, expected: str, tolerance: float | None) -> bool:
    if must_match_as_text(answer, expected):
        return same_text(answer, expected)
    if must_match_as_symbols(answer, expected):
        return same_symbols(answer, expected)
    return same_value(answer, expected, tolerance)


def _same_labelled(answer: str, expected: str, same: Same) -> bool | None:
    given, wanted = split_label(answer), split_label(expected)
    if given and wanted:
        keys = label_key(given[0]), label_key(wanted[0])
        if keys[0] == keys[1]:
            return same(given[1], wanted[1])
        # A derivative is not its function, and the parser takes f(2) for f(3).
        numbers = [re.findall(r"\d+", key) for key in keys]
        return False if "'" in "".join(keys) or (all(numbers) and numbers[0] != numbers[1]) else None
    if given and not _is_statement(expected):
        return same(given[1], expected)
    if wanted and not _is_statement(answer):
        return same(answer, wanted[1])
    # 2x = 10 is no solution, though math-verify would solve it.
    is_unsolved = wanted and is_constant(wanted[1]) and len(split(answer)) == 1 < len(split(answer, "="))
    return False if is_unsolved else None


def _is_statement(latex: str) -> bool:
    return len(split(latex, r"=|<|>|\\(?:[lgn]e|in)\b")) > 1


def _readings(latex: str, other: str) -> list[str]:
    """Without its unit. Against a plain number, 50% may be 50 or 0.5, and 2e-3 may be 0.002."""
    if _PERCENT.search(latex):
        number = _PERCENT.sub("", latex)
        return [number] if _PERCENT.search(other) else [number, rf"\frac{{{number}}}{{100}}"]
    value, unit = split_unit(latex)
    if scientific := re.fullmatch(r"(-?\d+(?:\.\d+)?)[eE]([-+]?\d+)", value):
        return [rf"{scientific[1]} \cdot 10^{{{scientific[2]}}}", value]
    return [tidy(value) if unit else value]
