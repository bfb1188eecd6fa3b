"""The user's own reward function."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any

from rlx.rewards.attempt import Attempt

_ARGUMENTS = ("prompt", "completion", "prompt_ids", "completion_ids")


class UserFunction:
    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        signature = inspect.signature(function)
        try:
            bound = signature.bind_partial(*_ARGUMENTS)
        except TypeError:
            raise TypeError(f"it must take ({', '.join(_ARGUMENTS)}, **row), not {signature}") from None
        self._taken = {*_ARGUMENTS, *bound.arguments}
        self._parameters = signature.parameters
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())

    def __call__(self, attempt: Attempt) -> float:
        columns = self._columns(attempt.task.row)
        value = self._function(
            attempt.prompt, attempt.completion, attempt.prompt_ids, attempt.completion_ids, **columns
        )
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        return _as_reward(value)

    def _columns(self, row: dict[str, Any]) -> dict[str, Any]:
        columns = {}
        for name, value in row.items():
            if name in self._taken:
                while name in self._taken or name in row:
                    name = f"row_{name}"
            if self._takes_any or name in self._parameters:
                columns[name] = value
        return columns


def _as_reward(value: Any) -> float:
    # A scalar of numpy or torch.
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise TypeError(f"the reward function returned {reprlib.repr(value)}, which is not a finite number")
    return float(number)
