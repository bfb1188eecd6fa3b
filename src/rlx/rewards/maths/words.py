"""Answers that are compared as text, because the parser would compute them."""

import re

from rlx.rewards.maths.latex import TEXT, plain

# A date or a version, which the parser would subtract or divide.
_DATE = re.compile(r"\d+([-/.])\d+\1\d+")
_LETTERS = r"[^\W\d_]{2,}"
_SHORT_WORDS = {"no", "on", "up", "in", "am", "pm"}


def same_words(answer: str, expected: str) -> bool:
    """Whether only braces, and the letter case of words, tell them apart."""
    sides = answer, expected
    is_text = any(map(_has_a_word, sides)) and not any(re.search(r"[\\^_]", plain(side)) for side in sides)
    return is_text and same_text(answer, expected)


def same_text(answer: str, expected: str) -> bool:
    one, other = plain(answer), plain(expected)
    if one == other or one.lower() != other.lower():
        return one == other
    written = " ".join(re.findall(rf"{TEXT}\{{([^{{}}]*)\}}", f"{answer} {expected}"))
    runs = re.findall(_LETTERS, one)
    is_formula = re.search(r"[+*=]| - ", one)
    return bool(re.search(_LETTERS, written)) or (any(map(is_word, runs)) and not is_formula)


def must_match_as_text(*sides: str) -> bool:
    """To the parser, "seat" and "east" are one product, 12:30 and 2:5 one ratio, and "1 2" is 3."""
    are_letters = all(re.fullmatch(r"(?:[^\W\d_]|[-'.,& ])+", plain(side)) for side in sides)
    words = are_letters and any(map(_has_a_word, sides))
    dates = any(_DATE.fullmatch(plain(side)) for side in sides)
    times = all(":" in side for side in sides) and any(re.match(r"\d+:\d\d", side) for side in sides)
    return words or dates or times or any(re.fullmatch(r"[\d.]+( [\d.]+)+", side) for side in sides)


def is_word(run: str) -> bool:
    """Unlike `Mgh`, `nRT`, `Ma` or `abc`, which are products."""
    if not run.isascii() or len(run) < 3:
        return not run.isascii() or run.lower() in _SHORT_WORDS
    has_a_vowel = re.search("[aeiouy]", run.lower())
    return bool(has_a_vowel) and (run[1:].islower() or run.isupper()) and not _are_neighbours(run.lower())


def _has_a_word(latex: str) -> bool:
    """Or letters whose order may matter, such as the tosses `HHT`."""
    latex = re.sub(r"\b(?:and|or)\b", ",", latex)
    if re.search(TEXT, latex) and "," not in latex:
        return True
    runs = re.findall(_LETTERS, plain(latex).lower())
    return any(len(run) > 3 or "o" in run or not _are_neighbours(run) for run in runs)


def _are_neighbours(run: str) -> bool:
    return ord(max(run)) - ord(min(run)) <= 2
