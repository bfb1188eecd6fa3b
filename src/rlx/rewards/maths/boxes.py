"""Finds the final answer: the last box, with any that stand beside it."""

import re
from typing import NamedTuple

from rlx.rewards.maths.latex import NAME, TEXT

_BOX = r"\\(?:boxed|fbox)(?![a-zA-Z])\s*"
_TOKEN = re.compile(rf"(?P<box>{_BOX}(?:\{{|(?P<bare>-?\d+(?:\.\d+)?))?)|\\.|[{{}}]", re.DOTALL)
# Maths delimiters, spacing and emphasis.
_LAYOUT = re.compile(
    rf"\\\\|\\[][() ,;:!]|\\q?quad|\\displaystyle|\\[hv]space\{{.*?\}}|\\(?:begin|end)\{{[a-z*]+\}}"
    rf"|\\(?:newline|enspace|thinspace|par|[$&])(?![a-z])|<br ?/?>|{_BOX}\{{\s*\}}"
    rf"|{TEXT}\{{([^{{}}]*)\}}|[$*~&`\"“”—\s]"
)
_LABEL = re.compile(rf"(?:^|(?<=[ ,;:(]))((?:{NAME}|[A-Z]{{2,3}}|\([a-z, ]+\)) ?=) ?$")
_NUMBERING = re.compile(r"(?i:part )?\(?\b(?:[a-hA-H]|[ivx]+|\d+)[.):]+ ?$")
_JOINING = {"and", "or", "also", "as", "well", "和", "或", "或者"}
_HEDGING = {"or", "maybe", "perhaps", "possibly", "alternatively", "else", "vs", "versus", r"\lor", r"\vee"}
_FILLING = {"the", "answer", "it", "is", "could", "might", "may", "can", "be", "even"}
_FILLING |= {"about", "around", "approximately", "roughly", "just"}


class FinalAnswer(NamedTuple):
    # Several boxes as one list.
    latex: str
    boxes: list[str]


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def final_answer(text: str) -> FinalAnswer | None:
    """None also when the last box is empty or cut off: an earlier one was not the final answer."""
    boxes = _boxes(text)
    if not boxes or not boxes[-1].content:
        return None
    boxes = [box for box in boxes if box.content]
    if len(boxes) == 1:
        return FinalAnswer(boxes[0].content, [boxes[0].content])
    following = _bare(text[boxes[-1].end :][:100])
    pieces, contents = list[str](), list[str]()
    for number in reversed(range(len(boxes))):
        earlier = boxes[number - 1] if number else _Box(0, 0, "")
        gap = _bare(text[earlier.end : boxes[number].start][-400:])
        label = _LABEL.search(gap)
        content = boxes[number].content
        contents.append(content)
        pieces.append(f"{label[1]} {content}" if label and "=" not in content else content)
        joint = earlier.content and _joint(gap[: label.start()] if label else gap, following)
        if not joint:
            break
        pieces.append(joint)
    return FinalAnswer("".join(reversed(pieces)) if len(contents) > 1 else contents[0], contents[::-1])


def _boxes(text: str) -> list[_Box]:
    """The outermost ones. One that never closes is empty."""
    first = re.search(_BOX, text)
    boxes: list[_Box] = []
    # For each open brace, its token if it began a box.
    opened: list[re.Match[str] | None] = []
    for token in _TOKEN.finditer(text, first.start()) if first else ():
        if token["box"]:
            boxes.append(_Box(token.start(), token.end(), token["bare"] or ""))
        if token[0] == "{" or (token["box"] and token[0].endswith("{")):
            opened.append(token if token["box"] else None)
        elif token[0] == "}" and opened and (box := opened.pop()):
            while boxes and boxes[-1].start >= box.start():
                boxes.pop()
            content = text[box.end() : token.start()].strip()
            inner = re.fullmatch(rf"{_BOX}\{{(.*)\}}", content, re.DOTALL)
            is_doubled = inner and not re.search(_BOX, inner[1])
            content = inner[1].strip() if inner and is_doubled else re.sub(_BOX, "", content)
            boxes.append(_Box(box.start(), token.end(), content))
    return boxes


def _bare(text: str) -> str:
    return " ".join(_LAYOUT.sub(r" \1 ", text).split())


def _joint(gap: str, following: str) -> str | None:
    """How two boxes with this between them are joined in a list. None if the second replaces the first."""
    gap = _NUMBERING.sub("", gap)
    # A unit, if the last box has it too.
    unit = re.match(r"(?:[^\s,;.]+ ?){0,2}?(?= ?(?:[,;]|\bor\b|\band\b|$))", gap)
    if unit and following.startswith(unit[0].strip()):
        gap = gap[unit.end() :]
    # Before "or", any unit.
    gap = re.sub(r"^(?:[^\s,;.]+ ?){1,2}(?=,? or\b)", "", gap)
    if gap == "to":
        return r" \text{ to } "
    if gap == "+":
        return " + "
    words = set(re.findall(r"[^\s,;.:/|()•，、；-]+", gap.lower()))  # noqa: RUF001
    if not words <= (_JOINING | _HEDGING | _FILLING if words & _HEDGING else _JOINING):
        return None
    return r" \text{ or } " if words & _HEDGING else r" \text{ and } " if "and" in words else ", "
