"""A class written for TRL's `environment_factory`: it has `reset(**row)`, and its other methods are tools."""

import ast
import inspect
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlx.environments.awaiting import finished
from rlx.environments.config import EnvironmentConfig
from rlx.environments.python_tool import PythonTool
from rlx.environments.step import Outcome, ToolOffer
from rlx.environments.tools import Tool, ToolEnvironment
from rlx.errors import RlxError

# Attributes are stored with the run, so these are left out.
_PRIVATE = re.compile(r"^_|api_?key|password|credential|(access|auth|api|hf)_?token", re.IGNORECASE)


def methods_as_tools(kind: Any, cfg: EnvironmentConfig) -> list[Tool]:
    subject = f"environment.factory={cfg.factory}"
    if not (inspect.isclass(kind) and hasattr(kind, "reset")):
        raise RlxError(f"{subject} must be a class with a method `reset`.")
    if not (hasattr(kind, "get_reward") or cfg.grade_last_reply):
        raise RlxError(
            f"{subject} has no get_reward(), so nothing would be rewarded. "
            "Set environment.grade_last_reply=true to use the run's reward."
        )
    return [
        Tool.of(method, f"{subject}: its public method {name}")
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_") and name not in ("reset", "get_reward")
    ]


class TrlEnvironment(ToolEnvironment):
    def __init__(
        self,
        cfg: EnvironmentConfig,
        kind: Any,
        methods: Sequence[Tool],
        tools: Sequence[Tool],
        python: PythonTool | None,
    ) -> None:
        self._inner = inner = kind(**cfg.options)
        own = [
            tool if inspect.isfunction(getattr(inner, tool.name)) else tool.bound_to(inner)
            for tool in methods
        ]
        super().__init__(cfg, [*tools, *own], python)

    def reset(self, row: dict[str, Any], seed: int) -> ToolOffer:
        text = finished(self._inner.reset(**row))
        if not isinstance(text, str | None):
            raise TypeError(f"it returned {reprlib.repr(text)}, and must return a text or None")
        return replace(super().reset(row, seed), appended=text or "")

    def close(self) -> Outcome:
        reward = finished(self._inner.get_reward()) if hasattr(self._inner, "get_reward") else 0.0
        return Outcome(reward, _plain_attributes(self._inner) if self._cfg.grade_last_reply else None)


def _plain_attributes(environment: object) -> dict[str, str]:
    """As Python literals. The reward runs in another job, where the object itself cannot go."""
    properties = inspect.getmembers(type(environment), lambda member: isinstance(member, property))
    state = {}
    for name in sorted({*getattr(environment, "__dict__", ()), *dict(properties)}):
        # One that is left out fails the reward that reads it.
        with suppress(Exception):
            value = getattr(environment, name)
            if not _PRIVATE.search(name) and ast.literal_eval(repr(value)) == value:
                state[name] = repr(value)
    return state
