"""Chains of equalities, whose last value counts only if the steps to it hold."""

import re
from itertools import pairwise

import sympy

from rlx.rewards.maths.latex import split, tidy
from rlx.rewards.maths.units import split_unit, units_differ
from rlx.rewards.maths.values import parse, same_parsed

# With these, a step may change the notation, as from radians to degrees.
_CONVERTED = re.compile(r"%|_|\\(?:circ|sin|cos|tan|log|[pb]?mod)|degree|percent")


def contradicts_itself(latex: str) -> bool:
    """Such as `x = 3 = 5`, which is two guesses."""
    if latex.count("=") < 2:
        return False
    for chain in split(tidy(latex)):
        numbers = [side for side in split(chain, "=") if _is_number(side)]
        if not all(_follows(*step) for step in pairwise(numbers)):
            return True
    return False


def _is_number(latex: str) -> bool:
    value = parse(_value(latex))
    return bool(re.search(r"\d|\\pi", latex)) and isinstance(value, sympy.Expr) and bool(value.is_number)


def _value(latex: str) -> str:
    return split_unit(latex)[0]


def _follows(before: str, after: str) -> bool:
    signs = [set(_CONVERTED.findall(side)) for side in (before, after)]
    if signs[0] != signs[1] or units_differ(before, after):
        return True
    # A decimal may be rounded to its last place.
    decimal = re.fullmatch(r"-?\d*\.(\d+)", _value(after))
    tolerance = 0.5 * 10.0 ** -len(decimal[1]) if decimal else None
    return same_parsed(parse(_value(before)), parse(_value(after)), tolerance)
