"""An episode in which the model may call functions. It ends with the first reply that calls none."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import ValidationError, validate_call

from rlx import plugins
from rlx.environments.awaiting import finished
from rlx.environments.calls import Call, MalformedCall, read_calls
from rlx.environments.config import EnvironmentConfig
from rlx.environments.python_tool import ProgramFailed, PythonTool
from rlx.environments.step import Step, ToolOffer
from rlx.errors import RlxError

# The kinds of `tool_errors`.
_MISTAKES = ("malformed_calls", "unknown_tools", "bad_arguments", "failed_calls")


class _Mistake(Exception):
    """The model's, which it gets to read."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    # Checks its arguments against their annotations.
    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any], subject: str) -> Self:
        from transformers.utils import get_json_schema

        try:
            return cls(get_json_schema(function), validate_call(function))
        except Exception as error:
            raise RlxError(
                f"{subject} cannot be offered as a tool: {str(error).rstrip('.')}. It needs a type for each "
                "argument, and a docstring that describes each under `Args:`."
            ) from error

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    def bound_to(self, owner: object) -> Self:
        return replace(self, function=self.function.__get__(owner))


class ToolEnvironment:
    def __init__(self, cfg: EnvironmentConfig, tools: Sequence[Tool], python: PythonTool | None) -> None:
        self._cfg, self._python = cfg, python
        self._tools = {tool.name: tool for tool in tools}

    def reset(self, row: dict[str, Any], seed: int) -> ToolOffer:
        if self._python:
            self._python.start_sandbox()
        return ToolOffer([tool.schema for tool in self._tools.values()])

    def step(self, text: str) -> Step:
        calls, most = read_calls(text), self._cfg.max_calls
        metrics = dict.fromkeys(("tool_errors", *_MISTAKES), 0) | {"tool_calls": len(calls)}
        if len(calls) > most:
            calls = [*calls[:most], MalformedCall(f"only the first {most} calls of a reply are made")]
        if self._python:
            self._python.start_clock()
        results = []
        for call in calls:
            try:
                content = self._result(call)
            except _Mistake as mistake:
                content = str(mistake)
                metrics["tool_errors"] += 1
                metrics[mistake.kind] += 1
            # The name that the model wrote could be any text.
            known = isinstance(call, Call) and call.name in self._tools
            results.append({"role": "tool", "name": call[0] if known else "unknown", "content": content})
        return Step(results or None, done=not results, metrics=metrics)

    def _result(self, call: Call | MalformedCall) -> str:
        if isinstance(call, MalformedCall):
            raise _Mistake("malformed_calls", f"Error: {call.problem}.")
        if (tool := self._tools.get(call.name)) is None:
            known = ", ".join(self._tools)
            raise _Mistake("unknown_tools", f"Error: there is no tool {call.name!r}. Choose among: {known}.")
        try:
            result = finished(tool.function(**call.arguments))
        except ProgramFailed as failure:
            raise _Mistake("failed_calls", str(failure)) from None
        except Exception as error:
            raise self._blame(tool, error) from error
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _blame(self, tool: Tool, error: Exception) -> Exception:
        """An outage must not look like the model's fault."""
        if isinstance(error, ValidationError) and error.title.rpartition(".")[2] == tool.name:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return _Mistake("bad_arguments", f"Error: {'; '.join(faults)}.")
        kinds = [kind.__name__ for kind in type(error).__mro__]
        if not set(kinds).isdisjoint(self._cfg.model_errors):
            return _Mistake("failed_calls", f"{kinds[0]}: {error}")
        where = f" in {place}" if (place := plugins.place(error)) else ""
        return RlxError(
            f"the tool {tool.name} raised {kinds[0]}{where}: {str(error).rstrip('.')}. If that is the "
            f"model's mistake, raise a ValueError, or add {kinds[0]} to environment.model_errors"
        )
