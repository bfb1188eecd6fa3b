"""The options of a multiple-choice question, and which of them an answer names."""

import re
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from rlx.data.cells import BadRow, as_typed, brief, is_blank, is_scalar, lower_keys, structure
from rlx.data.columns import Cells
from rlx.data.config import CHOICE_ANSWERS

_LABEL = r"(?:\({0}\)|\[{0}\]|{0} ?[).:\uff0e\u3001\uff09\uff1a])"
_LETTERS_ALONE = re.compile(r"[(\[]?[A-Za-z][)\].]?(?:(?:[ ,;&]+(?:and )?)[(\[]?[A-Za-z][)\].]?)*|[A-Z]+")
_WHOLE_NUMBER = re.compile(r"\d{1,3}(\.0)?")


@dataclass(frozen=True)
class Choices:
    # Without their letters, A first.
    texts: list[str]
    # The file's own name for each, where those are not A, B, C.
    labels: list[str]

    def __str__(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_in(self, question: str) -> bool:
        """Whether it already lists them all by their letters."""
        listed = _compact(question)
        return all(
            re.search(rf"{letter}\W{{0,6}}{re.escape(_compact(text))}", listed, re.IGNORECASE)
            for letter, text in zip(LETTERS, self.texts, strict=False)
        )


def read_choices(cells: Cells, key: str) -> Choices | None:
    """None if the row has none, or its column holds something other than options."""
    if "choices" not in cells.values:
        return None
    column, value = cells.names["choices"], cells.values["choices"]
    is_letter = str(cells.values.get("answer")).strip().upper() in tuple(LETTERS[:10])
    # Columns a, b, c and d may as well be a problem's coefficients.
    if column.startswith("a + b") and not is_letter:
        cells.forget("choices")
        return None
    if isinstance(value, str):
        value = _split_at_letters(value) or _listed(value, column)
    labels, texts = _labelled(value)
    while texts and is_blank(texts[-1]):
        texts = texts[:-1]
    if len(texts) < 2 or not all(text is None or is_scalar(text) for text in texts):
        if texts and is_letter:
            raise BadRow(
                f"its answer is a letter, but its {column!r} is no list of options: {brief(value)}. Write "
                f"them as a JSON list, or set {key}.columns.choices=\"''\" if the question has them."
            )
        cells.forget("choices")
        return None
    if len(texts) > len(LETTERS) or any(map(is_blank, texts)):
        raise BadRow(
            f"its {column!r} must hold 2 to {len(LETTERS)} options, none of them empty: {brief(texts)}. "
            f"If they are no options, set {key}.columns.choices=\"''\"."
        )
    texts = [as_typed(text, column).strip() for text in texts]
    marks = [
        re.match(_LABEL.format(letter) + r"\s*(?=\S)", text, re.IGNORECASE)
        for letter, text in zip(LETTERS, texts, strict=False)
    ]
    if all(marks):
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
    return Choices(texts, labels)


def _labelled(value: Any) -> tuple[list[str], list[Any]]:
    """The options' own labels, if they have any, and their texts."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        items = list(map(lower_keys, value))
        value = {name: [item.get(name) for item in items] for name in items[0]}
    if isinstance(value, list):
        return [], value
    fields = lower_keys(value) if isinstance(value, dict) else {}
    if isinstance(fields.get("text"), list):
        return [str(label) for label in fields.get("label") or fields.get("key") or ()], fields["text"]
    if fields and all(len(name) == 1 for name in fields):
        return sorted(name.upper() for name in fields), [fields[name] for name in sorted(fields)]
    return [], [value]


def _listed(text: str, column: str) -> Any:
    """A list written into one cell: as JSON, as Python prints it, or one option to a line."""
    if text.lstrip().startswith(("[", "{")):
        if re.fullmatch(r"\[('[^']*'\s+)+'[^']*'\]", text.strip()):
            # As NumPy prints an array.
            return re.findall(r"'([^']*)'", text)
        return structure(text, column)
    return next((text.strip().split(mark) for mark in "\n|;" if mark in text.strip()), text)


def _split_at_letters(text: str) -> list[str] | None:
    """`A) 21 B) 33` as a list. All the letters are marked alike."""
    first = re.match(r"\s*" + _LABEL.format("([Aa])"), text)
    if first is None:
        return None
    shape, texts, start = first[0].strip(), [], first.end()
    for letter in LETTERS[1:]:
        label = shape.replace("A", letter).replace("a", letter.lower())
        before = r"[\s,;]*" if shape.startswith(("(", "[")) else r"[\s,;]+"
        following = re.compile(before + re.escape(label)).search(text, start)
        if following is None:
            break
        texts.append(text[start : following.start()])
        start = following.end()
    return [*texts, text[start:]] if texts else None


def _compact(text: str) -> str:
    return re.sub(r"[\s$]+", "", text)


class AnswerKey:
    """Turns a file's answers into letters. A number is an index or an option, alike in all its rows."""

    def __init__(self, setting: str | None, key: str) -> None:
        self._setting = setting
        self._key = key
        self._way = setting

    def letters(self, value: Any, choices: Choices, column: str) -> str:
        items = value if isinstance(value, list) else [value]
        found = {letter for item in items for letter in self._letters(item, choices, column)}
        return ", ".join(sorted(found))

    def _letters(self, value: Any, choices: Choices, column: str) -> list[str]:
        typed = as_typed(value, column).strip()
        letters = LETTERS[: len(choices.texts)]
        by_text = [a for a, text in zip(letters, choices.texts, strict=True) if _same(text, typed)][:1]
        if self._setting == "text" and by_text:
            return by_text
        if typed in choices.labels[: len(letters)] and (isinstance(value, str) or not self._setting):
            return [letters[choices.labels.index(typed)]]
        if _WHOLE_NUMBER.fullmatch(typed):
            return self._number(value, int(float(typed)), by_text, letters, column)
        named = (
            re.findall("[A-Z]", typed.replace("and ", "").upper()) if _LETTERS_ALONE.fullmatch(typed) else []
        )
        if named and set(named) <= set(letters) and (len(typed) == 1 or not by_text):
            return named
        label = re.match(rf"(?:option |choice )|{_LABEL.format('[A-Z]')}", typed, re.IGNORECASE)
        if label and not by_text:
            # `Option B`, or the letter and then the text.
            return self._letters(
                typed[label.end() :] if label[0].endswith(" ") else label[0], choices, column
            )
        if not by_text:
            raise self._no_option(value, letters, column)
        return by_text

    def _number(self, value: Any, number: int, by_text: list[str], letters: str, column: str) -> list[str]:
        ways = {"text": by_text, "index": list(letters[number : number + 1])}
        if self._setting == "index_from_1":
            ways[self._setting] = list(letters[number - 1 : number]) if number else []
        possible = [way for way, found in ways.items() if found]
        if self._way in possible:
            return ways[self._way]
        if not possible or self._setting:
            raise self._no_option(value, letters, column)
        if ways["text"] == ways["index"]:
            return by_text
        if self._way or (len(possible) > 1 and isinstance(value, str)):
            raise BadRow(
                f"its {column!r}, {brief(value)}, leaves open whether the answers are options or their "
                f"indexes. Set {self._key}.choice_answers to one of {', '.join(CHOICE_ANSWERS)}."
            )
        self._way = possible[-1]
        return ways[self._way]

    def _no_option(self, value: Any, letters: str, column: str) -> BadRow:
        return BadRow(
            f"its {column!r}, {brief(value)}, is none of its options {letters[0]} to {letters[-1]}. Give a "
            f"letter, an index from 0 or the option's text. If indexes count from 1, set {self._key}."
            f"choice_answers=index_from_1; if there are no options, set {self._key}.columns.choices=\"''\"."
        )


def _same(option: str, answer: str) -> bool:
    return _compact(option).removesuffix(".0") == _compact(answer).removesuffix(".0")
