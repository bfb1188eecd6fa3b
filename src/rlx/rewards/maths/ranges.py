"""Sets of real numbers, written as solved inequalities, set-builders or intervals."""

import re
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import sympy

from rlx.rewards.maths.latex import CURLY, NAME, ROUND, inside, split
from rlx.rewards.maths.structures import pair_off
from rlx.rewards.maths.values import parse, same_parsed

_SIGN = r"<|>|\\[lgn]e(?![a-zA-Z])"
_MAY_BE_RANGE = re.compile(rf"{_SIGN}|\\mathbb\{{R\}}|\\infty|\\cup|\\mid|\\\{{[^{{}}]*[|:]")
_VARIABLE = rf"{NAME}|[fgh]\(x\)"
_BUILDER = re.compile(rf"({NAME}) ?(?:\\in ?\\mathbb\{{R\}} ?)?(?:\||:|\\mid)(.+)")
_FLIPPED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le"}


class _Range(NamedTuple):
    numbers: Any
    # Empty for an interval or a set-builder, whose variable has no meaning outside it.
    variables: frozenset[str] = frozenset()


def same_range(answer: str, expected: str, tolerance: float | None) -> bool | None:
    """None where this rule does not apply."""
    if not _MAY_BE_RANGE.search(f"{answer} {expected}"):
        return None
    given, wanted = _range(answer), _range(expected)
    if wanted and not given and re.search(_SIGN, f"{answer} {expected}"):
        # math-verify would solve the question's own inequality. A region such as y > 2x has no solved form.
        return None if wanted.numbers.free_symbols else False
    if not given or not wanted:
        return None
    if len(given.variables | wanted.variables) > 1:
        return None if wanted.numbers.free_symbols else False

    def same_piece(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
        ends = zip(one[:2], other[:2], strict=True)
        return one[2:] == other[2:] and all(a == b or same_parsed(a, b, tolerance) for a, b in ends)

    pieces = _pieces(given.numbers), _pieces(wanted.numbers)
    return given.numbers == wanted.numbers or (all(pieces) and pair_off(*pieces, same_piece))


def _pieces(numbers: Any) -> list[tuple[Any, ...]]:
    """The ends and the openness of each, or none if it is not made of intervals and points."""
    pieces = []
    for part in numbers.args if isinstance(numbers, sympy.Union) else [numbers]:
        if isinstance(part, sympy.Interval):
            pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
        elif isinstance(part, sympy.FiniteSet):
            pieces += [(point, point, False, False) for point in part.args]
        else:
            return []
    return pieces


def _range(latex: str) -> _Range | None:
    for separator, combine in ((r"\bor\b|\\cup", _union), (r"\band\b|[,;]|\\cap", None)):
        if len(parts := split(latex, separator)) > 1:
            ranges = [each for part in parts if (each := _range(part.strip(" ,")))]
            variables = frozenset().union(*(each.variables for each in ranges))
            if len(ranges) < len(parts) or len(variables) > 1:
                return None
            sets = [each.numbers for each in ranges]
            numbers = (
                combine(sets)
                if combine
                else _conjunction(sets, is_list=not re.search(r"\band\b|\\cap", latex))
            )
            return None if numbers is None else _Range(numbers, variables)
    if builder := _BUILDER.fullmatch(inside(latex, CURLY) or ""):
        found = _range(builder[2].strip())
        return _Range(found.numbers) if found and found.variables == {builder[1]} else None
    if re.search(_SIGN, latex):
        bracketed = inside(latex, ROUND, CURLY)
        return _range(bracketed) if bracketed else _inequality(latex)
    if member := re.fullmatch(rf"({_VARIABLE}) ?(=|\\in\b)(.+)", latex):
        found = _range(member[3].strip()) or (_range(rf"\{{{member[3]}\}}") if member[2] == "=" else None)
        return _Range(found.numbers, frozenset([member[1]])) if found else None
    return _written_set(latex)


def _written_set(latex: str) -> _Range | None:
    if len(sides := split(latex, r"\\setminus|(?<=\{R\}) ?-")) == 2:
        whole, removed = map(_range, sides)
        return _Range(whole.numbers - removed.numbers) if whole and removed else None
    if latex in (r"\mathbb{R}", r"\emptyset"):
        return _Range(sympy.Interval(-sympy.oo, sympy.oo) if "R" in latex else sympy.EmptySet)
    brackets = re.fullmatch(r"([(\[]|\\\{)(.+?)([)\]]|\\\})", latex)
    ends = list(map(_end, split(brackets[2], "[,;]"))) if brackets else [None]
    if not brackets or any(end is None for end in ends):
        return None
    if brackets[1] == r"\{":
        return _Range(sympy.FiniteSet(*ends))
    interval = len(ends) == 2 and sympy.Interval(*ends, brackets[1] == "(", brackets[3] == ")")
    return None if interval is False or interval is sympy.EmptySet else _Range(interval)


def _inequality(latex: str) -> _Range | None:
    """Only a solved one, whose variable stands alone."""
    pieces = [piece.strip() for piece in re.split(f"({_SIGN})", latex)]
    if len(pieces) == 3:
        places = [place for place in (0, 2) if re.fullmatch(_VARIABLE, pieces[place])]
        # In a < x, the variable is x.
        place = max(places, key=lambda place: (pieces[place] == "x", pieces[place] != "e"), default=1)
    else:
        place = 2 if len(pieces) == 5 else 1
    if place == 1 or not re.fullmatch(_VARIABLE, variable := pieces[place]):
        return None
    # Each as: variable, sign, end.
    bounds = [(_FLIPPED.get(pieces[1], pieces[1]), pieces[0])] if place else []
    bounds += [(pieces[-2], pieces[-1])] if place + 1 < len(pieces) else []
    ends = {sign[:2]: (sign, _end(text)) for sign, text in bounds}
    low, high, left_open, right_open = -sympy.oo, sympy.oo, True, True
    for sign, end in ends.values():
        if end is None or end.free_symbols & getattr(parse(variable), "free_symbols", set()):
            return None
        if sign == r"\ne":
            numbers = sympy.Interval.open(low, end) | sympy.Interval.open(end, high)
            return _Range(numbers, frozenset([variable])) if len(bounds) == 1 else None
        if sign in ("<", r"\le"):
            high, right_open = end, sign == "<"
        else:
            low, left_open = end, sign == ">"
    if len({sign in ("<", r"\le") for sign, _ in bounds}) < len(bounds):
        return None
    return _Range(sympy.Interval(low, high, left_open, right_open), frozenset([variable]))


def _end(latex: str) -> Any:
    end = parse(latex)
    if not isinstance(end, sympy.Expr) or end.is_Matrix:
        return None
    end = end.doit()
    return None if end.is_extended_real is False or end is sympy.nan else end


def _union(sets: list[Any]) -> Any:
    """None if two overlap: "x < 3 or x < 4" is two guesses."""
    overlap = any(isinstance(a & b, (sympy.Interval, sympy.Union)) for a, b in combinations(sets, 2))
    return None if overlap else sympy.Union(*sets)


def _conjunction(sets: list[Any], *, is_list: bool) -> Any:
    """People also list the pieces of a union with commas."""
    common = reduce(sympy.Intersection, sets)
    if common is sympy.EmptySet and is_list:
        return _union(sets)
    narrower = [each for each in sets if each != sympy.Interval(-sympy.oo, sympy.oo)]
    return None if common in narrower and len(narrower) > 1 else common
