"""The user's own reward function."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from rlx.rewards.attempt import Attempt

_ARGUMENTS = ("prompt", "completion", "prompt_ids", "completion_ids")


class UserFunction:
    """Gets the four arguments by position, or everything by name if its parameters ask for that."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        signature = inspect.signature(function)
        self._parameters = signature.parameters
        kinds = [each.kind for each in self._parameters.values()]
        self._takes_any = Parameter.VAR_KEYWORD in kinds
        by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        self._named = {name: each for name, each in self._parameters.items() if each.kind in by_name}
        # The parameters that the four would fill.
        self._slots = [
            name for name, each in self._parameters.items() if each.kind < Parameter.VAR_POSITIONAL
        ][:4]
        in_place = {name for name, usual in zip(self._slots, _ARGUMENTS, strict=False) if name == usual}
        has_room = len(self._slots) == 4 or Parameter.VAR_POSITIONAL in kinds
        self._fits_four = has_room and self._named.keys() & _ARGUMENTS <= in_place
        if not (self._fits_four or "completion" in self._named or kinds == [Parameter.VAR_KEYWORD]):
            raise TypeError(
                f"it must take ({', '.join(_ARGUMENTS)}, **row), or `completion` by name, not {signature}"
            )

    def __call__(self, attempt: Attempt) -> float:
        row = _row(attempt)
        four = (attempt.prompt, attempt.completion, attempt.prompt_ids, attempt.completion_ids)
        if self._fits_four and not self._asks_for_columns(row):
            value = self._function(*four, **self._accepted(_renamed(row, {*_ARGUMENTS, *self._slots})))
        else:
            offered = dict(zip(_ARGUMENTS, four, strict=True)) | _renamed(row, {*_ARGUMENTS})
            for name, each in self._named.items():
                if name not in offered and each.default is each.empty:
                    raise TypeError(f"the reward function's {name!r} is none of {', '.join(offered)}")
            value = self._function(**self._accepted(offered))
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        return _as_reward(value)

    def _asks_for_columns(self, row: dict[str, Any]) -> bool:
        """Whether the third or fourth parameter is a column or an option, which must not get token ids."""
        names = [name for name in self._slots[2:] if name in self._named]
        if all(name.endswith("ids") for name in names):
            return False
        # Loosely, so that a near miss is an error.
        columns = set(map(_loosely, row))
        defaults = (self._named[name].default for name in names)
        is_option = any(default is not None and default is not Parameter.empty for default in defaults)
        return is_option or any(_loosely(name.removeprefix("row_")) in columns for name in names)

    def _accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self._takes_any or name in self._named}


def _row(attempt: Attempt) -> dict[str, Any]:
    if not attempt.team:
        return attempt.task.row
    team = [
        {"name": member.name}
        | dict(zip(_ARGUMENTS, (member.prompt, text, member.prompt_ids, member.completion_ids), strict=True))
        for member, text in zip(attempt.team, attempt.completions, strict=True)
    ]
    return _renamed(attempt.task.row, {"team"}) | {"team": team}


def _loosely(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _renamed(row: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    columns = {}
    for name, value in row.items():
        if name in taken:
            while name in taken or name in row:
                name = f"row_{name}"
        columns[name] = value
    return columns


def _as_reward(value: Any) -> float:
    # A scalar of numpy or torch.
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise TypeError(f"the reward function returned {reprlib.repr(value)}, which is not a finite number")
    return float(number)
