"""Compares two expressions by math-verify, with its near misses closed."""

import logging
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy, normalize_latex
from math_verify.grader import is_equation, should_treat_as_complex, take_first_relation, take_last_relation

from rlx.rewards.maths.latex import TEXT
from rlx.rewards.maths.notation import spelt_for_the_parser

# Its removal of units reads 2m as 2, and drops a second guess made in \text{}.
_NORMALIZATION = replace(math_verify.LatexExtractionConfig().normalization_config, units=False, boxed="none")
_KEEP_CASE = ConversionConfig(lowercase_symbols=False)
_BASE = re.compile(r"(?<=[0-9A-F])\}?_ ?\{? ?(\d+) ?\}?$")

# It warns that its own time limits are off. They go by the wall clock, and the worker has a deadline.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def same_value(answer: str, expected: str, tolerance: float | None) -> bool:
    # The parser drops the base of 204_5.
    bases = [_BASE.search(side) for side in (answer, expected)]
    if bases[0] and bases[1] and bases[0][1] != bases[1][1]:
        return False
    # It also reads both of these as Euler's constant.
    if {tuple(set(re.findall(r"\\([gG])amma", side))) for side in (answer, expected)} == {("g",), ("G",)}:
        return False
    # A real x and a complex x would be different variables.
    is_real = not any(map(should_treat_as_complex, (answer, expected)))
    return same_parsed(parse(answer, is_real), parse(expected, is_real), tolerance)


def same_parsed(given: Any, wanted: Any, tolerance: float | None) -> bool:
    if tolerance and all(isinstance(side, sympy.Expr) and side.is_number for side in (given, wanted)):
        error = abs((given.doit() - wanted.doit()).evalf(30))
        # An error of just the tolerance must not fail by binary rounding.
        if error.is_Number and error.is_finite and error <= tolerance * (1 + 1e-9):
            return True
    if (
        _is_equation_against_value(given, wanted)
        or _case_differs(given, wanted)
        or _relate_other_numbers(given, wanted)
    ):
        return False
    return _is_close(given, wanted) and _same_repeats(given, wanted)


@lru_cache(maxsize=4096)
def parse(latex: str, is_real: bool = True) -> Any:
    """All of it as one expression, or else as a string.

    This is math-verify's parser. Its own `parse` ignores the case of variables, and may settle for a part.
    """
    latex = re.sub(rf"{TEXT}\{{[a-zA-Z ]{{3,}}\}}", lambda word: word[0].lower(), latex)
    latex = normalize_latex(spelt_for_the_parser(latex), _NORMALIZATION)
    # A lone 30° is 30 with a unit.
    in_radians = bool(re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", latex))
    try:
        return latex2sympy(
            latex,
            is_real=is_real,
            convert_degrees=in_radians,
            normalization_config=None,
            conversion_config=_KEEP_CASE,
        )
    # It raises a bare Exception for what it cannot read.
    except Exception:
        return latex


def _is_close(given: Any, wanted: Any) -> bool:
    # math-verify's tolerances are absolute, which makes all tiny numbers equal.
    zeros = max(_leading_zeros(given), _leading_zeros(wanted))
    close = math_verify.verify(
        wanted, given, float_rounding=6 + zeros, numeric_precision=15 + 2 * zeros, timeout_seconds=None
    )
    return close and not _exact_numbers_differ(given, wanted)


def _case_differs(*sides: Any) -> bool:
    """math-verify ignores the case of a lone name of several characters, such as R_1 or Omega, and of E."""
    if all(isinstance(side, (sympy.Tuple, sympy.Interval)) for side in sides):
        return any(map(_case_differs, *(side.args for side in sides)))
    if not all(isinstance(side, sympy.Basic) for side in sides):
        return False
    one, other = (
        {str(symbol) for symbol in side.free_symbols} | ({"e"} if side is sympy.E else set())
        for side in sides
    )
    return one != other and set(map(str.lower, one)) == set(map(str.lower, other))


def _relate_other_numbers(*sides: Any) -> bool:
    """To math-verify, 1 < 2 equals 2 < 3, since both are true."""
    if not all(isinstance(side, (sympy.Rel, sympy.And)) and not side.free_symbols for side in sides):
        return False
    one, other = ({term.evalf(6) for each in side.atoms(sympy.Rel) for term in each.args} for side in sides)
    return one != other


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
