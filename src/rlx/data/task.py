"""A task in the form that prompts and graders read, whatever file it came from."""

import ast
import builtins
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

# `function` and `stdio` are code. `text` gets no instruction added to its question.
Kind = Literal["math", "function", "stdio", "text"]


@dataclass(frozen=True, kw_only=True)
class CodeTests:
    """Exactly one of `asserts`, `check` and `inputs` is filled."""

    asserts: list[str] = field(default_factory=list)
    # Source that defines `check(candidate)`, and the name of the function to give it.
    check: str = ""
    entry_point: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # Given code that the program may continue or rely on: HumanEval's imports, helpers and signature.
    starter: str = ""
    # Runs after the program and before the tests.
    setup: str = ""
    # Seconds for one test, where the dataset states a limit.
    time_limit: float | None = None

    @property
    def function(self) -> str | None:
        """The name that `check` is given, or else the outermost that the first assert calls."""
        if self.entry_point or not self.asserts:
            return self.entry_point or None
        # Published tests have escapes such as '\w' in plain strings.
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(self.asserts[0].strip())))
        if any(isinstance(node, ast.FunctionDef) for node in nodes):
            return None
        called = [n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
        # A task may redefine a builtin, such as `sum`.
        return next((name for name in called if not hasattr(builtins, name)), called[-1] if called else None)


@dataclass(frozen=True, kw_only=True)
class Task:
    id: str | int
    kind: Kind
    # Chat turns with `role` and `content`. A plain question is one user turn.
    messages: list[dict[str, str]]
    # Starts the assistant's turn, and is graded as the start of the completion.
    prefix: str = ""
    answer: str | None = None
    tests: CodeTests | None = None
    # A completion that would be graded correct, for supervised training.
    solution: str | None = None
    # A preference pair: the better and the worse reply.
    chosen: str | None = None
    rejected: str | None = None
    # The source row's own columns, for the user's reward function.
    row: dict[str, Any] = field(default_factory=dict)

    @property
    def question(self) -> str:
        """All its turns as plain text."""
        return "\n\n".join(turn["content"] for turn in self.messages)

    @property
    def entry_point(self) -> str | None:
        """The function to write, where the tests name one."""
        return self.tests.function if self.tests else None
