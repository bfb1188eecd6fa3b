"""A row's answer, and a worked solution that ends in it."""

import re
from fractions import Fraction
from typing import Any

from rlx.data.cells import (
    BadRow,
    as_typed,
    brief,
    is_blank,
    is_scalar,
    lower_keys,
    plain_name,
    structure_if_any,
)
from rlx.data.chats import chat_turns
from rlx.data.columns import Cells

_MARKED_ANSWER = re.compile(r"(?:^|\s)####[ \t]*([^\s#].*)\Z")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_PARTS = re.compile(r"(?:[ $,;~]|\\[ ,;()]|\\q?quad|\band\b|\bor\b|\\text\{[ ,]*(?:and|or) *\})*")
_PLAIN_NUMBER = re.compile(r"(-)?(\d{0,18}\.?\d{1,18})?(?:\\[dt]?frac\{?(\d{1,18})\}?\{?([1-9]\d{0,17})\}?)?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")
# CodeContests' number for Python 3.
_PYTHON = (3, "3", "PYTHON3")


def typed_answers(cells: Cells, key: str) -> list[str]:
    """The spellings of the answer in the answer's column."""
    value, column = cells.values["answer"], cells.names["answer"]
    if "answer_has_parts" in cells.names:
        value = structure_if_any(value)
    items = [item for item in value if not is_blank(item)] if isinstance(value, list) else [value]
    remedy = f"If only your own reward reads it, set {key}.columns.answer=\"''\"."
    if not items or not all(map(is_scalar, items)):
        raise BadRow(f"its {column!r} must be one text or number, not {brief(value)}. {remedy}")
    typed = list(dict.fromkeys(as_typed(item, column).strip() for item in items))
    if str(cells.values.get("answer_has_parts")).lower() == "true":
        return [", ".join(typed)]
    if len({int(text) for text in typed if re.fullmatch(r"-?[0-9]{1,18}", text)}) > 1:
        # Taken for spellings, any one part of the answer would earn the whole reward.
        raise BadRow(
            f"its {column!r} must be one text or number, or spellings of one, not {brief(value)}. Write an "
            f"answer of several parts as one text, such as {', '.join(typed[:2])!r}. {remedy}"
        )
    if _SPREADSHEET_ERROR.fullmatch(typed[0]):
        raise BadRow(f"its {column!r} is the spreadsheet error {typed[0]}. Type the answer in.")
    return typed


def solutions(cells: Cells) -> list[str]:
    """The solutions in the solution's column, which holds one, a list of them, or a chat's reply."""
    if "solution" not in cells.values:
        return []
    value, column = cells.values["solution"], cells.names["solution"]
    several = plain_name(column) == "solutions"
    parsed = structure_if_any(value)
    if _is_reply(parsed):
        turns = chat_turns(parsed if isinstance(parsed, list) else [parsed], column) or []
        return [turn["content"] for turn in turns[-1:] if turn["role"] == "assistant"]
    value = parsed if several else value
    if isinstance(value, dict) and {"language", "solution"} <= value.keys():
        pairs = zip(value["language"], value["solution"], strict=False)
        value = [text for language, text in pairs if language in _PYTHON]
    items = value if isinstance(value, list) else [value]
    if several and not all(map(is_scalar, items)):
        cells.forget("solution")
        return []
    return [as_typed(item, column) for item in items if not is_blank(item)]


def _is_reply(value: Any) -> bool:
    last = value[-1] if isinstance(value, list) and value else value
    return isinstance(last, dict) and any(
        names <= lower_keys(last).keys() for names in ({"role", "content"}, {"from", "value"})
    )


def final_answer(worked: str) -> str | None:
    """What a worked solution marks as its answer: the last line's `#### 18`, or the last boxes."""
    if marked := _MARKED_ANSWER.search(worked.rstrip()[-1000:]):
        answer = marked[1]
        return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer
    parts: list[str] = []
    following = None
    for box in reversed(list(_BOX.finditer(worked))):
        content, end = _inside(box, worked)
        # Boxes side by side are the parts of one answer.
        beside = following is None or (end <= following and _BETWEEN_PARTS.fullmatch(worked, end, following))
        if is_blank(content) or not beside:
            break
        parts.insert(0, content.strip())
        following = box.start()
    return ", ".join({_value(part): part for part in parts}.values()) or None


def _value(answer: str) -> Fraction | str:
    """So that `3.5 or \\frac{7}{2}` is one answer, and not two."""
    if number := _PLAIN_NUMBER.fullmatch(answer.replace(" ", "")):
        sign, whole, above, below = number.groups()
        if whole or above:
            return (Fraction(whole or 0) + Fraction(int(above or 0), int(below or 1))) * (-1 if sign else 1)
    return answer


def _inside(box: re.Match[str], worked: str) -> tuple[str, int]:
    """A box's content, which is empty if it never closes, and where the box ends."""
    if box[1]:
        return box[1], box.end()
    depth = 1
    for brace in _BRACE.finditer(worked, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return worked[box.end() : brace.start()], brace.end()
    return "", len(worked)


def marked_answer(typed: str) -> str | None:
    """What an answer's cell marks as the answer, if it is a worked solution or a box."""
    is_list = typed.count("\\boxed") > 1 and is_bare(typed)
    return None if is_list else final_answer(typed)


def is_bare(text: str) -> bool:
    """Whether `text` could be an answer by itself. A run of words is taken for an explanation."""
    return not re.search(r"\n|\b[^\W\d]{2,} +[^\W\d]{2}", text.strip())


def boxed_solution(worked: str, answer: str) -> str:
    """`worked` ending as the maths prompt asks, without GSM8K's calculator notes and `####` line."""
    worked = worked.strip()
    if _MARKED_ANSWER.search(worked[-1000:]):
        worked = re.sub(r"<<[^<>]*=[^<>]*>>", "", worked.rpartition("####")[0]).rstrip()
    elif _BOX.search(worked):
        return worked
    # A box is in maths mode already.
    inside = re.sub(r"(?<!\\)\$([^$]+)(?<!\\)\$", r"\1", answer)
    ending = f"The answer is {answer}." if _BOX.search(answer) else f"The answer is \\boxed{{{inside}}}."
    return ending if worked in ("", answer) else f"{worked}\n{ending}"
