"""A task in the form that prompts and graders read, whatever file it came from."""

import ast
import builtins
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

# `function` and `stdio` are code. `text` and the puzzles get no instruction added to their question.
Kind = Literal["math", "function", "stdio", "text", "countdown", "sudoku", "reasoning_gym"]
PUZZLES = ("countdown", "sudoku")
GYM: Kind = "reasoning_gym"


@dataclass(frozen=True)
class Puzzle:
    question: str
    givens: list[int]
    answer: str
    # Empty if none is known.
    solution: str
    # Equal for one problem, however it is written.
    key: str


@dataclass(frozen=True, kw_only=True)
class CodeTests:
    """Exactly one of `asserts`, `check`, `inputs` and `calls` is filled."""

    asserts: list[str] = field(default_factory=list)
    # Source that defines `check(candidate)`, and the name of the function to give it.
    check: str = ""
    entry_point: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # Calls of `entry_point`: a JSON array of the arguments of each, and the JSON of what it should return.
    calls: list[str] = field(default_factory=list)
    returns: list[str] = field(default_factory=list)
    # Source of a program that judges an output, where many are right.
    checker: str = ""
    # How far a decimal may be off, and whether letter case counts, where the dataset states it.
    tolerance: float | None = None
    ignore_case: bool | None = None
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
    # Further spellings of the answer, any of which is right.
    spellings: list[str] = field(default_factory=list)
    # A multiple-choice question's options without their letters, A first. The answer is then a letter.
    choices: list[str] = field(default_factory=list)
    # The absolute error allowed in a numeric answer, where the dataset states it.
    tolerance: float | None = None
    tests: CodeTests | None = None
    # Countdown's numbers, whose target is the answer, or Sudoku's cells with 0 for a blank.
    givens: list[int] = field(default_factory=list)
    # A completion that would be graded correct, for supervised training.
    solution: str | None = None
    # A preference pair: the better and the worse reply.
    chosen: str | None = None
    rejected: str | None = None
    # The source row's own columns, for the user's reward function.
    row: dict[str, Any] = field(default_factory=dict)
    # Which of those the question came from.
    question_column: str = ""
    # Whether the user has written the whole prompt, so that the usual instruction is not added.
    own_prompt: bool = False
    # Its name among `datasets` or `eval.datasets`. None for the main sets.
    dataset: str | None = None

    @property
    def question(self) -> str:
        """All its turns as plain text."""
        return "\n\n".join(turn["content"] for turn in self.messages)

    @property
    def entry_point(self) -> str | None:
        """The function to write, where the tests name one."""
        return self.tests.function if self.tests else None
