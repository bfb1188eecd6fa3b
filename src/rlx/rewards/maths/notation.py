"""Notation that the parser drops or takes for arithmetic: to it f' is f, and 1:2:3 is 1/6."""

import re

from rlx.rewards.maths.latex import GREEK, SUBSCRIPT

_LETTER = rf"\\(?i:{'|'.join(GREEK)})|[a-zA-Z]"
_MARKED = re.compile(rf"({_LETTER})({SUBSCRIPT})? ?('+|(?<=[A-Z])\^(?:T\b|\{{T\}}|\\top\b))")
_ANGLE = re.compile(r"\\angle ?([A-Z])([A-Z])([A-Z])\b")
# The parser adds a whole number to any fraction or whole number after it, as if both were a mixed number.
_FACTOR = re.compile(
    r"(?<![\w^.])\d+(?= ?(?:[(\[](?:[\d (){}/]|\\frac)+[)\]]|\\binom|\\gcd))"
    r"|(?:\(-?\d+\)|\\binom ?\{\d+\} ?\{\d+\})(?= ?(?:[\d(]|\\frac|\\binom))"
)
_VECTOR = r"\\(?:vec|overrightarrow|hat|mathbf|boldsymbol) ?\{?[a-zA-Z]+\}?"
_DOTS = r"(?:\\[lc]?dots|\.\.\.?)"
_UNREADABLE = re.compile(
    "|".join(
        [
            r":[^:,]+:",
            # Minutes of arc, inches, and the derivative of a bracket.
            r"(?:\\circ|\d ?') ?\d|[)\]] ?'",
            rf"{_VECTOR} ?\\times ?{_VECTOR}",
            # Dots that leave out terms, unlike those that end a decimal.
            rf"(?:^|[^\d. ]|(?<![\d.])\d+) ?{_DOTS}",
            r"\\mp\b",
        ]
    )
)


def spelt_for_the_parser(latex: str) -> str:
    """A primed letter or an angle becomes a variable of its own, and products and powers are spelt out."""
    latex = _MARKED.sub(_as_variable, latex)
    latex = _ANGLE.sub(lambda angle: f"{angle[2]}_{{angle{''.join(sorted(angle.group(1, 3)))}}}", latex)
    if "\\begin" not in latex:
        # It would transpose (1 + r)^T.
        latex = re.sub(r"\^(?:T|\{T\})", "^{(T)}", latex)
    return _FACTOR.sub(r"\g<0> \\cdot ", latex)


def must_match_as_symbols(*sides: str) -> bool:
    """A lone 5' is 5 with a unit, but it is not 5''."""
    return any(map(_UNREADABLE.search, sides)) or all(re.search(r"\d ?'", side) for side in sides)


def same_symbols(*sides: str) -> bool:
    """Whether only spaces, and braces that group nothing, tell them apart."""
    return len({re.sub(r"\{(\w)\}| ", r"\1", re.sub(_DOTS, "...", side)) for side in sides}) == 1


def _as_variable(marked: re.Match[str]) -> str:
    letter, subscript, mark = marked.groups("")
    name = "transposed" if "^" in mark else "prime" * len(mark)
    return f"{letter}_{{{name}{''.join(filter(str.isalnum, subscript))}}}"
