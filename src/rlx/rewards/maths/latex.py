"""LaTeX as text: one spelling for each notation, and splitting outside brackets."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from unicodedata import normalize

TEXT = r"\\(?:text(?:bf|rm|it|normal)?|mbox|mathrm) ?"
GREEK = "alpha beta gamma delta epsilon kappa lambda mu nu sigma tau omega rho theta phi psi eta xi".split()  # noqa: SIM905
# Braces with up to one more level inside.
GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
SUBSCRIPT = rf"_ ?(?:{GROUP}|\\text ?{GROUP}|\w)"
# One variable.
NAME = rf"(?:[a-zA-Z]|\\(?i:{'|'.join(GREEK)})(?![a-zA-Z]))(?:{SUBSCRIPT})?"
COMMA = r",(?<!\d,)|,(?!\d{3}(?!\d))|;|\b(?:and|or)\b"

# ruff: noqa: RUF001
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–", "-")
    | {"′": "'", "″": "''"}
    | {"°": r"^\circ ", "℃": r"^\circ C", "℉": r"^\circ F", "ℝ": r"\mathbb{R}", "、": ",", "⁄": "/"}
    | {
        symbol: rf" \{name} "
        for name, symbols in {
            **{"times": "×", "cdot": "·⋅∙", "div": "÷", "pm": "±", "infty": "∞", "angle": "∠", "mid": "∣"},
            **{"le": "≤⩽≦", "ge": "≥⩾≧", "ne": "≠", "cup": "∪", "cap": "∩", "in": "∈", "emptyset": "∅"},
            **{"setminus": "∖", "langle": "⟨", "rangle": "⟩", "Omega": "\u03a9\u2126", "mu": "\u03bc\u00b5"},
            **{"pi": "π", "theta": "θ", "alpha": "α", "beta": "β", "lambda": "λ", "phi": "φϕ", "Delta": "Δ"},
        }.items()
        for symbol in symbols
    }
)
_SYNONYMS = {
    **{"varnothing": r"\emptyset", "varphi": r"\phi", "varepsilon": r"\epsilon", "vartheta": r"\theta"},
    **{"uppi": r"\pi", "imath": " i", "infin": r"\infty", "degree": r"^\circ", "ohm": r"\Omega"},
    **{"lt": "<", "gt": ">", "neq": r"\ne", "lbrace": r"\{", "rbrace": r"\}", "lbrack": "[", "rbrack": "]"},
    **{"lor": " or ", "vee": " or ", "land": " and ", "wedge": " and ", "bigcup": r"\cup", "colon": ":"},
    **dict.fromkeys(["leq", "leqq", "leqslant"], r"\le"),
    **dict.fromkeys(["geq", "geqq", "geqslant"], r"\ge"),
    **dict.fromkeys(["dfrac", "tfrac", "cfrac", "nicefrac", "sfrac"], r"\frac"),
    **dict.fromkeys(["dbinom", "tbinom"], r"\binom"),
    **dict.fromkeys(["backslash", "smallsetminus"], r"\setminus"),
    **dict.fromkeys(["vert", "lvert", "rvert"], "|"),
    **dict.fromkeys(["left", "right", "middle", "displaystyle", "textstyle"], ""),
    **{f"{size}{side}": "" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r")},
}
_NUMBER = r"-?(?:\\\$)?\d+(?:,\d{3})*(?:[./]\d+)?"
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], re.sub(r"\D", "", match[3])
    if len(whole + fixed + period) > 1000:
        return match[0]
    value = Fraction(f"{whole}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _system(match: re.Match[str]) -> str:
    rows = [row.strip(" ,") for row in re.sub(r"& ?=", "=", match[2]).split("\\\\")]
    is_system = all("=" in row and "&" not in row for row in rows if row)
    return ", ".join(filter(None, rows)) if is_system else match[0]


_Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]
_UNICODE: _Rules = [
    (r"[⁰¹²³⁴-⁹⁺⁻ⁿⁱˣᵀ]+", lambda match: f"^{{{normalize('NFKC', match[0])}}}"),
    (r"[₀-₉₊₋ₙ]+", lambda match: f"_{{{normalize('NFKC', match[0])}}}"),
    (r"[¼-¾⅐-⅞]", lambda match: r"\frac{{{}}}{{{}}}".format(*normalize("NFKC", match[0]).split("⁄"))),
    (r"\^\{(\d+)\}[⁄/]_\{(\d+)\}", r"\\frac{\1}{\2}"),
    (r"(?:\d[\u0304\u0305])+", lambda match: rf"\overline{{{match[0][::2]}}}"),
    (r"([√∛∜]) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|\w))", r"\1{\2\3\4}"),
    (r"[√∛∜]", lambda match: {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}[match[0]]),
]
_SPELLINGS: _Rules = [
    (r"\$, ?\$", ", "),
    (r"\\(?:text)?color ?\{\w+\}|^\\underline(?=\{[^{}]+\}$)", ""),
    (r"\^\{((?:\\prime ?)+)\}|\^\\prime", lambda match: "'" * match[0].count("prime")),
    (r"(?<!\\)\$|[€£¥₹]|(?<!\\)\\[!()]|\\(?:left|right)\.", ""),
    (r"\\\\|\\([a-zA-Z]+)", lambda match: _SYNONYMS.get(match[1], match[0])),
    (r"(= ?-?[\d.]+) *\\q?quad *(?=[a-zA-Z] ?=)", r"\1, "),
    (r"(?<!\\)\\(?:[ ,;:]|q?quad\b)|~|\s", " "),
    (r" +", " "),
    # A number that is typeset as text, along with its unit or its name.
    (rf"^ ?{TEXT}\{{ ?({_NUMBER}) ([a-zA-Z][a-zA-Z ./()-]*(?:\^\d)?)\}}\.? ?$", r"\1 \\text{ \2}"),
    (rf"^ ?{TEXT}\{{ ?((?:[a-zA-Z] ?= ?)?{_NUMBER}(?: ?\\?%)?) ?\}}\.? ?$", r"\1"),
    (r"<=|>=", lambda match: r"\le " if match[0] == "<=" else r"\ge "),
    (rf"{TEXT}\{{ ?,? ?(and|or) ?\}}", r" \1 "),
    (rf"(?:{TEXT}|\\operatorname)(?:\{{([ei]|\\pi)\}}|(?<= )([ei])\b)|\{{\\rm ([ei])\}}", r" \1\2\3"),
    (rf"\\operatorname\{{({_FUNCTIONS})\}}|{TEXT}\{{({_FUNCTIONS})\}}(?= ?[\w(\\])", r"\\\1\2 "),
    (r"\\(?:mathbb|Bbb) ?(?:R|\{R\})|\\R\b", r"\\mathbb{R}"),
    (rf"(?i)^(?:{TEXT}\{{)?all real(?:s| numbers)\}}?$", r"\\mathbb{R}"),
    (r"\^\{ ?\\circ ?\}", r"^\\circ "),
    (r"\{([^{}]+)\\over\b([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"(?:\\\{ ?)?\\begin\{(cases|aligned|array)\}(?:\{l+\})?(.*)\\end\{\1\}", _system),
    (r"(\d*)\.(\d*) ?\\(?:overline|bar) ?(\{\d+\}|\d)", _repeating),
    (r"(\d*)\.(\d*) ?(\\dot ?(?:\{\d\}|\d)(?:\d* ?\\dot ?(?:\{\d\}|\d))*)", _repeating),
    (r"(?<![^-= ])(\d+)\.(\d*)\((\d+)\)$", _repeating),
    (r"(\d*)\.(\d{0,9}?)((\d)\4\4+|(\d{2,9}?)\5+) ?(?:\.\.\.|\\[lc]?dots)", _repeating),
    (r" +", " "),
    (r"^ ?(-?\d+) (\d+)/(\d+) ?$", r"\1\\frac{\2}{\3}"),
]


@lru_cache(maxsize=4096)
def tidy(latex: str) -> str:
    if not latex.isascii():
        latex = normalize("NFKC", _rewrite(latex, _UNICODE).translate(_SYMBOLS))
    latex = _rewrite(latex, _SPELLINGS).strip()
    # In a matrix, a space separates entries instead of thousands.
    if not latex.endswith("]") and not re.fullmatch(r"\([^,]*\)", latex):
        latex = re.sub(r"(?<=\d) (?=\d{3}\b(?!/))", "", latex)
    return latex.removesuffix(".").strip()


def _rewrite(latex: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        latex = re.sub(pattern, replacement, latex)
    return latex


def plain(latex: str) -> str:
    """Without braces and text commands."""
    return " ".join(re.sub(rf"{TEXT}|[{{}}]", " ", latex).replace("\\&", "&").split()).removesuffix(".")


def split(latex: str, separator: str = COMMA) -> list[str]:
    """At each match of `separator` that is outside all brackets. Empty parts are left out."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"([(\[{{]|\\langle|\\begin)|([)\]}}]|\\rangle|\\end)|{separator}", latex):
        depth += bool(token[1]) - bool(token[2])
        if depth == 0 and not token[1] and not token[2]:
            parts.append(latex[start : token.start()])
            start = token.end()
    return [part.strip() for part in [*parts, latex[start:]] if part.strip()]


def inside(latex: str, *brackets: tuple[str, str]) -> str | None:
    """What one of these pairs of brackets holds, if it encloses everything."""
    for left, right in brackets:
        if latex.startswith(left) and latex.endswith(right):
            content, depth = latex[len(left) : -len(right)], 0
            for bracket in re.findall(r"[][(){}]|\\[lr]angle", content):
                depth += 1 if bracket in ("(", "[", "{", r"\langle") else -1
                if depth < 0:
                    return None
            return content.strip()
    return None


ROUND, SQUARE, CURLY, ANGLED = ("(", ")"), ("[", "]"), (r"\{", r"\}"), (r"\langle", r"\rangle")
