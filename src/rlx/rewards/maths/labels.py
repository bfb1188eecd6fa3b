"""`quantity = value`, as opposed to an equation that is itself the answer."""

import re

from rlx.rewards.maths.latex import GROUP, NAME, SUBSCRIPT, TEXT, plain, split, tidy
from rlx.rewards.maths.words import is_word

_POINTS = rf"(?:[A-Z](?:{SUBSCRIPT})?'* ?){{1,6}}"
_ARGUMENTS = r"(?:\((?:[^()]|\([^()]*\))*\)|\[[^][]*\])"
_PRIMES = r"(?:'+|\^\{?(?:\\prime ?)+\}?|\^\{(?:-1|\(\w\))\}|\^[T*])?"
_ACCENT = r"\\(?:overline|overrightarrow|widehat|overarc|vec|hat|bar|d?dot|tilde|mathbf|boldsymbol)"
_D = r"(?:d|\\partial|\\mathrm\{d\})(?:\^\{?\d\}?)?"
_THING = (
    rf"(?:(?:\\Delta ?)?{NAME}|{_POINTS}|{_ACCENT} ?(?:{GROUP}|\w)(?:{SUBSCRIPT})?"
    rf"|(?:m ?)?\\(?:angle|measuredangle|triangle) ?(?:{_POINTS}|\w|{GROUP}))"
)
_WORDS = rf"(?:{TEXT}|\\operatorname)\{{[a-zA-Z .']+\}}"
_QUANTITY = re.compile(
    "|".join(
        [
            rf"{_THING}{_PRIMES}|\\?\| ?{_THING} ?\\?\||\[{_POINTS}\]",
            # A function's value. x(x + 1) is a product.
            rf"(?:(?![xyz]\(.*[-+]){NAME}|\\mathbb\{{[EP]\}}|\\Pr|\([a-z] ?\\circ [a-z]\))"
            rf"{_PRIMES} ?{_ARGUMENTS}",
            rf"{_WORDS}(?:{SUBSCRIPT})? ?(?:{_THING}|{_ARGUMENTS})?",
            rf"\\(?:sin|cos|tan|cot|sec|csc|det|gcd|max|min|deg|dim|arg) ?(?:{_THING}|{_ARGUMENTS})",
            rf"\\frac ?\{{{_D} ?(?:{NAME})?\}} ?\{{{_D}[^{{}}]+(?:{GROUP})?\}}"
            rf" ?(?:{_ARGUMENTS}|{NAME}(?:{_ARGUMENTS})?)?",
            r"d[a-zA-Z] ?/ ?d[a-z]|\\(?:lim|int|sum|prod)(?![a-z]).*",
        ]
    )
)
_COORDINATES = ({"x", "y", "z"}, {"r", r"\theta"})


def split_label(latex: str) -> tuple[str, str] | None:
    """The quantity and its value. Of a chain of equalities, the last value counts."""
    sides = split(latex, "=") if "=" in latex else []
    if len(sides) < 2 or len(split(latex)) > 1:
        return None
    for label, value in ((sides[0], sides[-1]), (sides[-1], sides[0])):
        if is_quantity(label):
            return None if _is_relation(label, value) else (label, value)
        # With a formula on the left, "2x + 1 = y" is no label.
        if len(sides) > 2 or _variables(label):
            break
    return None


def is_quantity(latex: str) -> bool:
    words = latex.split()
    are_words = bool(words) and all(map(str.isalpha, words)) and any(map(is_word, words))
    return are_words or bool(_QUANTITY.fullmatch(latex))


def label_key(label: str) -> str:
    """The same for `AB`, `|AB|` and `\\overline{AB}`, or for `a_n` and `a_{n}`."""
    key = re.sub(r"\\overline(?=\{[A-Z]{2})|\|(?=[A-Z]{2})|(?<=[A-Z]{2})\||m ?(?=\\angle)", "", label)
    key = re.sub(r"\^? ?\\prime", "'", plain(key)).replace(" ", "")
    key = re.sub(r"^(?:\\fracdydx|dy/dx|f'\(x\)|y'\(x\))$", "y'", key)
    return key.lower() if key.isalpha() and not key.isupper() and is_word(key) else key


def without_asked_quantity(answer: str, question: str) -> str:
    """After "Find $x + y$", even `x + y = 5` is only a label."""
    sides = split(tidy(answer), "=") if "=" in answer else []
    if len(sides) < 2 or len(split(tidy(answer))) > 1:
        return answer
    asked = re.findall(
        r"(?i:find|compute|evaluate|calculate|determine|express|what is|value of|solve for)"
        r" (?:\$([^$]+)\$|\\\((.+?)\\\)|([^$\\.?,]+)[.?])",
        question,
    )
    return sides[-1] if label_key(sides[0]) in {label_key(tidy("".join(each))) for each in asked} else answer


def is_constant(latex: str) -> bool:
    return not _variables(latex) - {"e", "i"}


def _is_relation(label: str, value: str) -> bool:
    """A curve such as y = 2x + 3, a recurrence, or an equation that is not solved."""
    variables = _variables(value)
    if any(label in names and variables & names for names in _COORDINATES):
        return True
    term = re.fullmatch(rf"([a-zA-Z]){SUBSCRIPT}", label)
    return label in variables or bool(
        term and re.search(rf"\b{term[1]}_\{{?[a-z]", re.sub(r"\d", " ", value))
    )


def _variables(latex: str) -> set[str]:
    latex = re.sub(rf"{TEXT}\{{[^{{}}]*\}}|\\(?:begin|end)\{{\w+\}}", " ", latex)
    return {token for token in re.findall(rf"{NAME}|\\[a-zA-Z]+", latex) if re.fullmatch(NAME, token)}
