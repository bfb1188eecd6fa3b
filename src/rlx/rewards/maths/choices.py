"""Answers to multiple-choice questions."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product

from rlx.rewards.maths.equivalence import is_equivalent
from rlx.rewards.maths.latex import TEXT, plain, tidy

_STYLE = rf"(?:{TEXT}|\\math(?:bf|sf|it) ?|\\textsf ?|\\textcircled ?)"
_LEAD = r"(?i:(?:the )?(?:correct )?(?:option|choice|answer|letter)(?: is)?:? ?)*"
_FIRST = re.compile(
    rf"({_LEAD})(?:[(\[] ?([A-Za-z]) ?[)\]][.:]?|([A-Za-z])(?: ?[).:]| -(?= )|$)|([A-Z])(?=[ ,]))[ ,]*(.*)"
)
_LAST = re.compile(rf"(.+?),? \({_LEAD}([A-Z])\)")
_LETTER = r"(?<![\w\\])[A-J](?![\w'])"
_MARKERS = (
    r"(?<![A-Za-z])\( ?{} ?\)",
    r"(?<!\w)\[{}\]",
    r"(?<![^\s{{$]){}\)",
    r"(?<![^\s{{$]){}[.:](?=[\s}}$])",
)


@lru_cache(maxsize=256)
def options_in(question: str) -> dict[str, str]:
    """The text after (A), (B) and so on, by letter."""
    for marker, letters in product(_MARKERS, ("ABCDEFGHIJ", "abcdefghij")):
        found = _markers(question, [re.compile(marker.format(letter)) for letter in letters])
        # Two of these may well be the ends of sentences, or the parts of a question.
        is_doubtful = (letters.islower() or marker == _MARKERS[-1]) and len(found) == 2
        if len(found) > 1 and not is_doubtful:
            ends = [each.start() for each in found[1:]] + [len(question)]
            texts = (question[each.end() : end] for each, end in zip(found, ends, strict=True))
            return dict(zip(letters.upper(), map(_option_text, texts), strict=False))
    return {}


def _markers(question: str, patterns: Sequence[re.Pattern[str]]) -> list[re.Match[str]]:
    """From the last A that a B follows, since the question itself may name an A."""
    last_second = max((each.start() for each in patterns[1].finditer(question)), default=0)
    found = list(patterns[0].finditer(question, 0, last_second))[-1:]
    for pattern in patterns[1:]:
        if not found or not (following := pattern.search(question, found[-1].end())):
            break
        found.append(following)
    return found


def same_choice(answer: str, expected: str, options: Mapping[str, str]) -> bool | None:
    """None where the expected answer is no choice, or the given one is better compared as a value."""
    if not options and not re.search("[A-Z]", expected):
        return None
    wanted, given = _choice(expected, options), _choice(answer, options)
    if wanted and not _fits(*wanted, options):
        return None
    if wanted is None:
        # The data gives the option's text, and the model its letter.
        letters = _letters_of(expected, options) if given else []
        if len(letters) != 1 or is_equivalent(answer, expected):
            return None
        wanted = letters[0], ""
    if given is None:
        is_text = options and not re.search(_LETTER, plain(answer))
        return _letters_of(answer, options) == [wanted[0]] if is_text else None
    return given[0] == wanted[0] and _fits(*given, options or dict([wanted]))


def _fits(letter: str, text: str, options: Mapping[str, str]) -> bool:
    """The text beside a letter must not be a second guess."""
    if text and options.get(letter):
        return _same_option(text, options[letter])
    return not re.search(rf"{_LETTER}|\bor\b|(?:^|[ (])[a-j]\)|^is (?:not|wrong|incorrect)", plain(text))


def _choice(latex: str, options: Mapping[str, str]) -> tuple[str, str] | None:
    """The letter, and the text that comes with it."""
    text = re.sub(rf"{_STYLE}\{{([^{{}}]*)\}}", r" \1 ", tidy(latex))
    text = " ".join(re.sub(rf"{_STYLE}\{{([^{{}}]*)\}}|\*\*", r" \1 ", text).split()).removesuffix(".")
    if first := _FIRST.fullmatch(text):
        letter, rest = first[2] or first[3] or first[4], first[5]
        # Without options to go by, b is a variable, and B + 1 or (B)(C) a formula.
        is_formula = rest and (first[4] or not re.match(r"[\w$-]|\\(?!cdot|times|cup|cap)", rest))
        if letter.upper() in options or (not options and letter.isupper() and not is_formula):
            return letter.upper(), rest
    last = _LAST.fullmatch(text)
    return (last[2], last[1]) if last and last[2] in options else None


def _letters_of(text: str, options: Mapping[str, str]) -> list[str]:
    return [letter for letter, option in options.items() if _same_option(text, option)]


def _same_option(text: str, option: str) -> bool:
    text = re.sub(r"^\(([^(),]*)\)$", r"\1", text)
    return plain(tidy(text)) == plain(tidy(option)) or is_equivalent(text, option)


def _option_text(text: str) -> str:
    """Up to the end of its line or sentence, without the layout around it."""
    text = re.sub(r"^(?:[\s}$*:]|\\[ ,;])+", "", text).partition("\n")[0]
    text = re.split(r"(?<![A-Z][a-z])(?<![A-Z])\.\$? +(?=[A-Z])| (?:Answer|Choose|Give|Put|Select) ", text)[0]
    return re.sub(rf"(?:[\s$,;.*]|\\q?quad|\\[ ,;\\]|{_STYLE}\{{|\bor)+$", "", text[:1000])
