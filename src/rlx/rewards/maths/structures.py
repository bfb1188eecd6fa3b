"""Answers with parts: named values, matrices and lists. Each rule gives None where it does not apply."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from rlx.rewards.maths.labels import is_quantity, label_key, split_label
from rlx.rewards.maths.latex import ANGLED, COMMA, CURLY, GREEK, NAME, ROUND, SQUARE, inside, split

Same = Callable[[str, str], bool]
Rows = list[list[str]]
Point = dict[str, str]
_One = TypeVar("_One")
_Other = TypeVar("_Other")

_ENVIRONMENT = re.compile(r"\\begin\{([pbB]?matrix|smallmatrix|array)\}(?:\{[lcr| ]+\})?(.*)\\end\{\1\}")
_TRANSPOSED = re.compile(r"(.*[])}]) ?\^ ?\{?(?:T|t|\\top|\\intercal|\\(?:mathrm|mathsf|text)\{T\})\}?")
_CONDITION = r"[<>|:]|\\(?:[lgn]e|mid|infty|cup)\b"
_ROW_END = r";|\\\\(?:\[\w+\])?"


def same_sets(answer: str, expected: str, same: Same) -> bool | None:
    """A set, or a choice of values, is no tuple and no interval, though the parser takes it for one."""
    sides = [re.sub(rf"^{NAME} ?\\in\b ?", "", side) for side in (answer, expected)]
    if any(_is_set(one) and _entries(other) for one, other in (sides, sides[::-1])):
        return False
    members = [inside(side, CURLY) or side for side in sides]
    # Its members may be sets or tuples in turn.
    is_nested = members != sides and any(
        all(inside(part, CURLY) or _entries(part) for part in split(each)) for each in members
    )
    if is_nested and not re.search(_CONDITION + "|=", answer + expected):
        return pair_off(split(members[0]), split(members[1]), same)
    return None


def _is_set(latex: str) -> bool:
    if re.search(_CONDITION, latex) or _entries(latex):
        return False
    parts = split(inside(latex, CURLY) or latex)
    names = [label_key(labelled[0]) for part in parts if (labelled := split_label(part))]
    if len(set(names)) > 1:
        return len(split(latex, r"\bor\b")) == len(parts)
    is_marked = inside(latex, CURLY) or len(names) > 1 or len(split(latex, r"\bor\b")) > 1
    return bool(is_marked and len(parts) > 1) or (len(parts) == 1 and "\\pm" in latex and "," not in latex)


def same_named_values(answer: str, expected: str, same: Same) -> bool | None:
    """Names go by name, and against a bare tuple in alphabetical order."""
    ours, theirs = _points(answer), _points(expected)
    if ours and theirs:
        return pair_off(
            ours, theirs, lambda a, b: a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
        )
    named, bare = (ours, expected) if ours else (theirs, answer)
    if not named or "=" in bare:
        return None

    def agree(one: str, other: str) -> bool:
        return same(one, other) if ours else same(other, one)

    tuples = [[point[name] for name in sorted(point, key=_alphabetical)] for point in named]
    parts = split(inside(bare, CURLY) or bare)
    if all(entries := list(map(_entries, parts))):
        return pair_off(tuples, entries, lambda a, b: _in_order(a, b or [], agree))
    # x_1 and x_2 are roots, in any order.
    are_roots = len({name.partition("_")[0] for name in named[0]}) == 1
    if inside(bare, CURLY) and not are_roots:
        return False
    return len(tuples) == 1 and (pair_off if are_roots else _in_order)(tuples[0], parts, agree)


def same_matrix(answer: str, expected: str, same: Same) -> bool | None:
    """Order and shape count. A row or a column equals the tuple of its entries."""
    ours, theirs = _matrix(answer), _matrix(expected)
    if not ours and not theirs:
        return None
    # Such as a multiple of a matrix, which the parser can compute.
    if any(not rows and "\\begin" in side for rows, side in ((ours, answer), (theirs, expected))):
        return None
    ours, theirs = ours or _shaped_like(answer, theirs or []), theirs or _shaped_like(expected, ours or [])
    return _in_order(ours, theirs, lambda one, other: _in_order(one, other, same))


def same_parts(answer: str, expected: str, same: Same) -> bool:
    """Part by part, for those that the parser cannot read whole, such as parts with units."""
    ours, theirs = (inside(side, ROUND, ANGLED) for side in (answer, expected))
    if ours or theirs:
        parts = split(ours or answer), split(theirs or expected)
        return len(parts[0]) > 1 and _in_order(*parts, same)
    given, wanted = (split(inside(side, CURLY) or side) for side in (answer, expected))
    return len(given) > 1 and pair_off(given, wanted, same)


def pair_off(ours: Sequence[_One], theirs: Sequence[_Other], same: Callable[[_One, _Other], bool]) -> bool:
    """Whether each has a partner of its own, in any order."""
    if len(ours) != len(theirs):
        return False
    left = list(theirs)
    for one in ours:
        partner = next((number for number, other in enumerate(left) if same(one, other)), None)
        if partner is None:
            return False
        del left[partner]
    return True


def _in_order(ours: Sequence[_One], theirs: Sequence[_Other], same: Callable[[_One, _Other], bool]) -> bool:
    return len(ours) == len(theirs) and all(map(same, ours, theirs))


def _points(latex: str) -> list[Point] | None:
    """From `x = 1, y = 2` or `(x, y) = (1, 2)`, and further solutions in the same form."""
    if "=" not in latex and "\\in" not in latex:
        return None
    points: list[Point] = []
    names: list[str] = []
    parts = split(inside(latex, CURLY) or latex)
    for part in (each for one in parts for each in split(("=" in one and inside(one, ROUND)) or one)):
        *left, right = split(part, r"=|\\in\b") or [""]
        if len(left) == 1 and (entries := _entries(left[0])) and all(map(is_quantity, entries)):
            names, left = list(map(label_key, entries)), []
        if names and not left:
            for values in map(_entries, split(inside(right, CURLY) or right)):
                if not values or len(values) != len(names):
                    return None
                points.append(dict(zip(names, values, strict=True)))
        elif labelled := split_label(part):
            if not points or label_key(labelled[0]) in points[-1]:
                points.append({})
            points[-1][label_key(labelled[0])] = labelled[1]
        else:
            return None
    are_alike = all(len(point) > 1 and point.keys() == points[0].keys() for point in points)
    return points if are_alike else None


def _alphabetical(name: str) -> tuple[int, str, int]:
    """Greek letters come after Latin ones, as in (r, θ). Words stay in the order in which they were given."""
    letter, _, index = name.partition("_")
    if letter[1:] in GREEK:
        return 1 + GREEK.index(letter[1:]), index, 0
    if len(letter) > 2 and letter.isalpha() and letter.islower():
        return len(GREEK) + 1, "", 0
    return (0, letter.lower(), int(index)) if index.isdecimal() else (0, name.lower(), 0)


def _entries(latex: str) -> list[str] | None:
    """Of a tuple or a vector."""
    if rows := _matrix(latex):
        return [entry for row in rows for entry in row] if 1 in (len(rows), len(rows[0])) else None
    entries = split(inside(latex, ROUND, SQUARE, ANGLED) or "", "[,;]")
    return entries if len(entries) > 1 else None


def _matrix(latex: str) -> Rows | None:
    """Its rows, if it can be nothing but a matrix."""
    if transposed := _TRANSPOSED.fullmatch(latex):
        rows = _matrix(transposed[1]) or [_entries(transposed[1]) or []]
        return [list(column) for column in zip(*rows, strict=True)] if len({*map(len, rows)}) == 1 else None
    content = inside(latex, ROUND, SQUARE)
    environment = _ENVIRONMENT.fullmatch(content or latex)
    if environment and "\\begin" not in environment[2]:
        return [split(row, "&") for row in split(environment[2], _ROW_END)]
    if not content:
        return None
    lines = split(content, rf"{_ROW_END}|,|(?<=\]) ?(?=\[)")
    nested = [inside(line, SQUARE) for line in re.split(r"(?<=\]) ?[,;]? ?(?=\[)", content)]
    if latex.startswith("[") and all(nested):
        return [_row(line or "") for line in nested]
    rows = list(map(_row, split(content, _ROW_END)))
    # (1; 2) is how some countries write a pair.
    is_column = len(rows) > 1 and latex.startswith("[")
    return (
        rows
        if is_column or any(len(row) > 1 for row in (rows if len(rows) > 1 else map(_row, lines)))
        else None
    )


def _row(latex: str) -> list[str]:
    entries = split(latex, "[,&]")
    if len(entries) > 1:
        return entries
    # Spaces separate entries unless they belong to an operator, a command or a unit.
    spaced = split(latex, " ")
    is_entry = r"-?(?:[\w.]+(?:[/^][\w.]+)?|\\(?:frac|sqrt)[\d{].*|\\pi)"
    are_entries = all(re.fullmatch(is_entry, entry) for entry in spaced)
    are_numbers = sum(bool(re.search(r"\d", entry)) for entry in spaced) > 1
    return spaced if are_entries and (are_numbers or not re.search(r"[\d\\]|\w{2}", latex)) else entries


def _shaped_like(latex: str, rows: Rows) -> Rows:
    """What is a matrix only beside one: a tuple, a tuple of rows, or a list in square brackets."""
    entries = _entries(latex) or split(latex, COMMA)
    if all(nested := list(map(_entries, entries))):
        return [row or [] for row in nested]
    is_column = all(len(row) == 1 for row in rows) and not latex.startswith("[")
    return [[entry] for entry in entries] if is_column else [entries]
