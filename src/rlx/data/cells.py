"""Reading one cell as text, a number or a structure."""

import ast
import json
import re
import warnings
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rlx.data.records import TypedFloat

# A list or object of texts or of further objects. An interval or a set of numbers does not look so.
_NESTED_AS_TEXT = re.compile(r"""\s*(\[\s*["'{\]]|\{\s*["'])""")


class BadRow(Exception):
    """A row makes no task. The message is the cause and its remedy; the catcher adds the place."""


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Task ID`, `task-id` and `taskId` are all `task_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.strip().lstrip("\ufeff#").strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == [] or value == {}


def is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float)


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


def as_flag(value: object, column: str) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "yes", "1", "false", "no", "0"):
        raise BadRow(f"its {column!r} must be true or false, not {brief(value)}.")
    return text in ("true", "yes", "1")


def as_number(value: Any) -> float:
    """NaN unless it is one."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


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


def structure_if_any(value: Any) -> Any:
    """Likewise, for a cell that may as well be text that begins with a bracket."""
    if not (isinstance(value, str) and _NESTED_AS_TEXT.match(value)):
        return value
    try:
        return structure(value, "")
    except BadRow:
        return value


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


def require_characters(text: str, column: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise BadRow(f"its {column!r} holds half of a character, {half!r}. Remove it.") from error
