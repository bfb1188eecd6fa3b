"""Reading one cell as text, a structure, chat messages or an answer."""

import ast
import json
import re
import warnings
from decimal import Decimal
from typing import Any

from rlx.data.columns import BadRow, brief, is_blank, plain_name
from rlx.data.records import TypedFloat

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_MARKED_ANSWER = re.compile(r"(?:^|\s)####[ \t]*([^\s#].*)\Z")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")


def as_typed(value: object, column: str) -> str:
    """A text or number cell as the file spells it."""
    if isinstance(value, str):
        return value
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float):
        # Not 1e-07, which LaTeX would read with Euler's number.
        return format(Decimal(repr(value)), "f")
    raise BadRow(f"its {column!r} must be text or a number, not {brief(value)}.")


def parse_python(source: str) -> ast.Module:
    with warnings.catch_warnings():
        # Published tests have escapes such as '\w' in plain strings.
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise BadRow(f"{brief(source)} is not valid Python ({error}).") from error


def structure(value: Any, column: str) -> Any:
    """A list or object, which CSV holds as JSON or, when pandas wrote it, as a Python literal."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return _python_literal(value.strip(), column)


def _python_literal(text: str, column: str) -> Any:
    # NumPy prints arrays without commas, and Python would silently join their strings into one.
    if re.search(r"""(?<!\\)['"]\n ['"]|(?<!\\)' 'assert\b""", text):
        raise BadRow(f"its {column!r} is a printed NumPy array: {brief(text)}. Write the list as JSON.")
    try:
        [statement] = parse_python(text).body
        return ast.literal_eval(statement.value)  # type: ignore[attr-defined]
    except (BadRow, ValueError, TypeError, AttributeError) as error:
        raise BadRow(
            f"its {column!r} is not a valid list or object: {brief(text)}. Write it as JSON."
        ) from error


def lower_keys(item: dict[Any, Any]) -> dict[str, Any]:
    return {plain_name(str(key)): value for key, value in item.items()}


def chat_turns(value: Any, column: str) -> list[dict[str, str]] | None:
    """The cell's messages, or None if it is a plain question."""
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = structure(value, column)
    return [_turn(item, column) for item in value] if isinstance(value, list) else None


def _turn(item: Any, column: str) -> dict[str, str]:
    item = structure(item, column)
    fields = lower_keys(item) if isinstance(item, dict) else {}
    role = _ROLES.get(str(fields.get("role") or fields.get("from")).strip().lower())
    content = fields.get("content", fields.get("value"))
    if role is None or content is None:
        raise BadRow(
            f"each message in {column!r} needs a content and a role (system, user or assistant), "
            f"unlike {brief(item)}."
        )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadRow(f"a message in {column!r} holds something other than text: {brief(content)}.")
        content = "".join(part["text"] for part in content)
    return {"role": role, "content": as_typed(content, column)}


def final_answer(worked: str) -> str | None:
    """What a worked solution marks as its answer: the last line's `#### 18`, or the last box."""
    if marked := _MARKED_ANSWER.search(worked.rstrip()[-1000:]):
        answer = marked[1]
        return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer
    boxes = list(_BOX.finditer(worked))
    if not boxes:
        return None
    if boxes[-1][1]:
        return boxes[-1][1]
    depth = 1
    for brace in _BRACE.finditer(worked, boxes[-1].end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            answer = worked[boxes[-1].end() : brace.start()]
            return None if is_blank(answer) else answer.strip()
    return None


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
    ending = f"The answer is \\boxed{{{answer}}}."
    return ending if worked in ("", answer) else f"{worked}\n{ending}"
