"""The user's own reward function: calling it, and reading what it returns."""

import inspect
import json
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from rlx.rewards import arguments
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RewardConfig
from rlx.rewards.conventions import ARGUMENTS, CONVENTIONS, Parameters, choose
from rlx.trajectory import Grade

# What Python says when a string is read as a list of messages.
_TAKEN_FOR_MESSAGES = re.compile(r"string indices must be integers|'str' object has no attribute 'get'")


class UserFunction:
    """Under a batched convention it is given one prompt's attempts, and otherwise one attempt."""

    def __init__(
        self, function: Callable[..., object], cfg: RewardConfig, options: Mapping[str, Any] | None = None
    ) -> None:
        self._function, self._cfg, self._options = function, cfg, dict(options or {})
        self.parameters = parameters = Parameters.of(function)
        # How it was last called.
        self.description = ""
        self._fails_on_strings = False
        if choose(parameters, cfg.convention, ()) == "rlx" and not parameters.fit_rlx:
            raise TypeError(
                f"it must take ({', '.join(ARGUMENTS)}, **row), or `completion` by name, or TRL's "
                f"`completions`, or verl's `solution_str`, not {parameters.text}"
            )
        if not parameters.takes_any_name and (unknown := self._options.keys() - parameters.named):
            raise TypeError(f"it takes {parameters.text}, and has no option {min(unknown)!r}")

    def __call__(self, attempts: Sequence[Attempt]) -> list[Grade]:
        first = attempts[0]
        convention = choose(self.parameters, self._cfg.convention, arguments.row_of(first))
        self.description = CONVENTIONS[convention]
        match convention:
            case "rlx":
                return [_grade(self._call(*arguments.for_rlx(first, self.parameters)))]
            case "verl":
                return [_grade(self._call((), arguments.for_verl(first)), keys=("score", "reward"))]
            case "verl_batch":
                values = _one_each(self._call((), arguments.for_verl_batch(attempts)), len(attempts))
                return [_grade(value, keys=("score", "reward")) for value in values]
            case "comlrl":
                return [_grade(*_one_each(self._call(*arguments.for_comlrl(first)), 1))]
            case "trl":
                return self._call_as_trl(attempts)
        raise ValueError(f"unknown convention {convention!r}")

    def _call_as_trl(self, attempts: Sequence[Attempt]) -> list[Grade]:
        chat = self._gives_messages(attempts[0])
        try:
            return self._call_with_lists(attempts, chat=chat)
        except Exception:
            if chat or self._cfg.chat_messages is not None or not self._needs_messages(attempts[0]):
                raise
        self._fails_on_strings = True
        return self._call_with_lists(attempts, chat=True)

    def _gives_messages(self, attempt: Attempt) -> bool:
        """TRL goes by the type of the `prompt` column. Without one, the function's own code may tell."""
        task = attempt.task
        if self._cfg.chat_messages is not None:
            return self._cfg.chat_messages
        if self._fails_on_strings or isinstance(task.row.get(task.question_column or "prompt"), list):
            return True
        return "prompt" not in task.row and "content" not in task.row and _reads_content(self._function)

    def _needs_messages(self, attempt: Attempt) -> bool:
        # Not the attempt's own text, which may be empty and fail in another way.
        try:
            self._call_with_lists([replace(attempt, text="An answer.")], chat=False)
        except Exception as error:
            return bool(_TAKEN_FOR_MESSAGES.search(str(error)))
        return False

    def _call_with_lists(self, attempts: Sequence[Attempt], *, chat: bool) -> list[Grade]:
        form = "chat messages" if chat else "strings"
        self.description = f"{CONVENTIONS['trl']}; completions are {form}"
        logged: list[dict[str, Any]] = [{} for _ in attempts]

        def log_extra(column: str, values: Sequence[object]) -> None:
            for parts, value in zip(logged, values, strict=True):
                parts[column] = value

        def log_metric(name: str, value: object) -> None:
            log_extra(name, [value] * len(attempts))

        named = arguments.for_trl(attempts, chat=chat) | {"log_extra": log_extra, "log_metric": log_metric}
        values = _one_each(self._call((), named), len(attempts))
        return [
            _skipped() if value is None else _grade(value, parts)
            for value, parts in zip(values, logged, strict=True)
        ]

    def _call(self, by_position: Sequence[Any], by_name: dict[str, Any]) -> Any:
        parameters, offered = self.parameters, by_name | self._options
        if missing := parameters.required - {*parameters.slots[: len(by_position)], *offered}:
            raise TypeError(f"the reward function's {min(missing)!r} is none of {', '.join(offered)}")
        if not parameters.takes_any_name:
            offered = {name: value for name, value in offered.items() if name in parameters.named}
        value = self._function(*by_position, **offered)
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        return value


def _reads_content(function: Callable[..., object]) -> bool:
    """Whether its code holds the key of a message's text."""
    function = inspect.unwrap(getattr(function, "func", function))
    constants = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)]
    for constant in constants:
        constants += constant.co_consts if isinstance(constant, CodeType) else ()
    return any(isinstance(constant, str) and constant == "content" for constant in constants)


def _one_each(returned: Any, count: int) -> Sequence[Any]:
    # An array of numpy or torch.
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, (list, tuple)) or len(values) != count:
        raise TypeError(
            f"the reward function was given {count} completions and returned {reprlib.repr(returned)}, not "
            "a list with a reward for each. If it grades one completion, set reward.convention=rlx"
        )
    return values


def _skipped() -> Grade:
    """TRL's way to say that a function does not apply to a sample."""
    detail = {"error": "the reward function returned None", "skipped": True}
    return Grade(reward=0.0, correct=False, verdict="grader_error", detail=json.dumps(detail))


def _grade(
    value: Any, logged: Mapping[str, Any] | None = None, keys: Sequence[str] = ("reward", "score")
) -> Grade:
    """Whether it is correct is for the grader to say."""
    parts = dict(logged or {})
    if isinstance(value, Mapping):
        key = next((key for key in keys if key in value), None)
        if key is None:
            raise TypeError(
                f"the reward function returned {reprlib.repr(value)}, with no 'reward' or 'score'"
            )
        parts |= {name: part for name, part in value.items() if name != key}
        value = value[key]
    if (reward := _number(value)) is None:
        hint = ". If it was written for TRL, set reward.convention=trl" if isinstance(value, list) else ""
        raise TypeError(
            f"the reward function returned {reprlib.repr(value)}, which is not a finite number{hint}"
        )
    components = {
        _metric_name(name): number for name, part in parts.items() if (number := _number(part)) is not None
    }
    detail = json.dumps({"components": components}) if components else None
    return Grade(reward=reward, correct=False, verdict="wrong", detail=detail)


def _number(value: Any) -> float | None:
    # A scalar of numpy or torch.
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(number) if isinstance(number, numbers.Real) and math.isfinite(number) else None


def _metric_name(name: object) -> str:
    """MLflow takes only these characters, in a name that is also a plain relative path."""
    steps = re.sub(r"[^\w./ -]", "_", str(name))[:100].split("/")
    return "/".join(step if step.strip(". ") else "_" for step in steps)
