"""The settings of a dataset: where it is, which rows to use and how to read them."""

import codecs
import math
import re
from dataclasses import dataclass, field
from typing import Any

from rlx.data.task import GYM, PUZZLES
from rlx.data.template import is_template, named_columns
from rlx.errors import RlxError, require, require_choice
from rlx.plugins import is_reference

MAX_ROW_MB = 64

# `code` is `function` or `stdio`, whichever each row's tests are.
KIND_CHOICES = ("math", "code", "function", "stdio", "text", *PUZZLES, GYM)

CHOICE_ANSWERS = ("index", "index_from_1", "text")

_SPLIT = re.compile(r"(?P<name>[\w.-]*)(?:\[ *(?P<start>-?\d+%?)? *: *(?P<stop>-?\d+%?)? *\])?")


@dataclass(frozen=True)
class SplitChoice:
    """A parsed `name[start:stop]`. Any part may be missing."""

    name: str = ""
    start: str | None = None
    stop: str | None = None

    @classmethod
    def parse(cls, text: str | None, key: str) -> "SplitChoice":
        match = _SPLIT.fullmatch(text or "")
        if match is None:
            raise RlxError(
                f"{key}={text!r} is not possible: it must be a split's name with an optional slice, "
                "such as test, test[33:163] or train[:10%]."
            )
        return cls(**match.groupdict())

    @property
    def sliced(self) -> bool:
        return self.start is not None or self.stop is not None

    def rows(self, count: int) -> range:
        """The chosen ones of `count` rows."""

        def bound(text: str | None) -> int | None:
            if text is None:
                return None
            return round(count * int(text[:-1]) / 100) if text.endswith("%") else int(text)

        return range(count)[bound(self.start) : bound(self.stop)]


@dataclass(kw_only=True)
class ColumnsConfig:
    """The column that holds each part of a task. None recognises the usual names; '' reads no column."""

    id: str | None = None
    # Plain text or chat messages.
    question: str | None = None
    # A passage that the question is about, shown before it.
    context: str | None = None
    # The options of a multiple-choice question, shown after it.
    choices: str | None = None
    answer: str | None = None
    solution: str | None = None
    # The better reply of a preference pair, as text or chat messages.
    chosen: str | None = None
    # The worse one.
    rejected: str | None = None
    # Asserts, a `check` function, standard inputs, or a function's arguments.
    tests: str | None = None
    # What those inputs should print, where that has a column of its own.
    test_output: str | None = None
    # The name of the function to give to `check`.
    entry_point: str | None = None
    # A Python program that judges an output, where many are right.
    checker: str | None = None
    # How far a number may be off.
    tolerance: str | None = None
    # A system message.
    system: str | None = None
    # The start of the assistant's turn.
    prefix: str | None = None
    # Divides a lone file into train, validation and test.
    split: str | None = None


@dataclass(kw_only=True)
class ToyConfig:
    # `sort` the digits, or name the `last_digit`.
    task: str = "sort"
    # How many digits a task has.
    digits: int = 7
    train_tasks: int = 20_000
    eval_tasks: int = 500


@dataclass(kw_only=True)
class PuzzleConfig:
    # The most problems to generate. Small sizes have fewer.
    train_tasks: int = 20_000
    eval_tasks: int = 500
    # For tiny models: the bare problem as the prompt, and the bare answer as the reply.
    short: bool = False

    def check(self, key: str) -> None:
        for name in ("train_tasks", "eval_tasks"):
            count = getattr(self, name)
            require(1 <= count <= 1_000_000, f"{key}.{name}", count, "from 1 to 1,000,000")


@dataclass(kw_only=True)
class CountdownConfig(PuzzleConfig):
    # How many numbers a problem has. None generates three, and keeps all the rows of a file.
    numbers: int | None = None
    max_number: int = 100
    max_target: int = 100
    # Those that a generated problem is built with. An answer may use all four.
    operators: str = "+-*/"

    def check(self, key: str) -> None:
        super().check(key)
        require(self.numbers is None or 2 <= self.numbers <= 8, f"{key}.numbers", self.numbers, "from 2 to 8")
        for name in ("max_number", "max_target"):
            require(
                2 <= getattr(self, name) <= 10**6, f"{key}.{name}", getattr(self, name), "from 2 to 1,000,000"
            )
        require(re.fullmatch(r"[-+*/]+", self.operators), f"{key}.operators", self.operators, "some of +-*/")


@dataclass(kw_only=True)
class SudokuConfig(PuzzleConfig):
    # Empty cells of a generated puzzle.
    blanks: int = 8

    def check(self, key: str) -> None:
        super().check(key)
        require(1 <= self.blanks <= 12, f"{key}.blanks", self.blanks, "from 1 to 12, for a single solution")


@dataclass(kw_only=True)
class GymConfig:
    # The most problems to generate, shared evenly between the tasks. Some tasks have fewer.
    train_tasks: int = 2000
    eval_tasks: int = 200
    # The task's own settings: +dataset.reasoning_gym.options.NAME=VALUE.
    options: dict[str, Any] = field(default_factory=dict)

    def check(self, key: str) -> None:
        for name in ("train_tasks", "eval_tasks"):
            count = getattr(self, name)
            require(1 <= count <= 100_000, f"{key}.{name}", count, "from 1 to 100,000")


@dataclass(kw_only=True)
class DatasetConfig:
    # `toy` is generated. Any other name is only a label.
    name: str = "custom"
    # A hub id, or a local folder or file.
    path: str | None = None
    # A hub branch, tag or commit.
    revision: str | None = None
    # Which of a hub dataset's configurations to read. None is its default one. For reasoning_gym: its tasks.
    subset: str | None = None
    # A split with an optional slice, such as `test[33:163]`. None is `train`, or the only split.
    train_split: str | None = None
    # Likewise. None is `validation`, else `test`, else the held-out part.
    eval_split: str | None = None
    # The share of the questions that is held out when training and evaluation have one split between them.
    held_out: float = 0.1
    # The most questions to hold out.
    max_held_out: int = 500
    # Hold that part out even in a run that trains nothing, which otherwise evaluates the whole split.
    always_hold_out: bool = False
    # Its share of each epoch's tasks, relative to the other sets of a run that has `datasets`.
    weight: float = 1.0
    # Divides a lone file by id: a split's name -> its first and last id.
    id_splits: dict[str, list[int]] = field(default_factory=dict)
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    # One of KIND_CHOICES. None decides from each row's columns.
    kind: str | None = None
    # The whole prompt, in place of the question and the usual instruction: a template such as
    # "Solve: {question}", or FILE.py:NAME for a function from a row to text or chat messages.
    prompt: str | None = None
    # Keyword arguments for that function: +dataset.prompt_options.X=1.
    prompt_options: dict[str, Any] = field(default_factory=dict)
    # What a number means as the answer to a multiple-choice question: one of CHOICE_ANSWERS. None finds out.
    choice_answers: str | None = None
    # Asserts to show with a question that does not name its function. At least one always stays hidden.
    shown_tests: int = 1
    # Of text files. None is UTF-8, or UTF-16 or UTF-32 where the first bytes say so.
    encoding: str | None = None
    # Of CSV and TSV files. None finds it from the header.
    delimiter: str | None = None
    # False reads double quotes in CSV and TSV cells as plain text.
    quoting: bool = True
    # Leave out and count rows that make no task, where the default is to stop at the first.
    skip_bad_rows: bool = False
    # Leave them out anyway, if they are at most this share of the rows. Some named sets have a few.
    max_bad_share: float = 0.0
    # Larger rows are refused.
    max_row_mb: int = MAX_ROW_MB
    # Read only by `dataset=toy`.
    toy: ToyConfig = field(default_factory=ToyConfig)
    # Read only by those kinds, which are generated unless there is a path.
    countdown: CountdownConfig = field(default_factory=CountdownConfig)
    sudoku: SudokuConfig = field(default_factory=SudokuConfig)
    reasoning_gym: GymConfig = field(default_factory=GymConfig)

    @property
    def generated(self) -> bool:
        return self.name == "toy" or self.kind == GYM or (self.kind in PUZZLES and self.path is None)

    def check(self, key: str) -> None:
        """Refuse impossible values. `key` is this config's place, such as `eval.dataset`."""
        self.countdown.check(f"{key}.countdown")
        self.sudoku.check(f"{key}.sudoku")
        if self.name == "toy":
            self._check_toy(key)
        elif self.kind == GYM:
            self.reasoning_gym.check(f"{key}.reasoning_gym")
            require(self.path is None, f"{key}.path", self.path, "unset, since these tasks are generated")
            require(
                self.subset, f"{key}.subset", self.subset, "a task such as gcd, several as gcd+lcm, or all"
            )
        elif not self.generated:
            require(self.path, f"{key}.path", self.path, "a file, a folder or a hub id")
        SplitChoice.parse(self.train_split, f"{key}.train_split")
        SplitChoice.parse(self.eval_split, f"{key}.eval_split")
        require(0 < self.held_out < 1, f"{key}.held_out", self.held_out, "a share above 0 and below 1")
        require(self.max_held_out >= 1, f"{key}.max_held_out", self.max_held_out, "at least 1")
        require(0 < self.weight < math.inf, f"{key}.weight", self.weight, "a finite number above 0")
        for name, ids in self.id_splits.items():
            require(len(ids) == 2 and ids[0] <= ids[1], f"{key}.id_splits.{name}", ids, "[first id, last id]")
        require(self.columns.question != "", f"{key}.columns.question", "", "a column's name")
        if self.kind is not None:
            require_choice(f"{key}.kind", self.kind, KIND_CHOICES)
        if self.choice_answers is not None:
            require_choice(f"{key}.choice_answers", self.choice_answers, CHOICE_ANSWERS)
        self._check_prompt(f"{key}.prompt")
        require(self.shown_tests >= 0, f"{key}.shown_tests", self.shown_tests, "at least 0")
        if self.encoding is not None:
            known = _is_text_encoding(self.encoding)
            require(known, f"{key}.encoding", self.encoding, "a text encoding, such as cp1252")
        if self.delimiter is not None:
            possible = len(self.delimiter) == 1 and self.delimiter not in '"\r\n'
            require(possible, f"{key}.delimiter", self.delimiter, "one character, not a quote or a line end")
        require(0 <= self.max_bad_share <= 1, f"{key}.max_bad_share", self.max_bad_share, "from 0 to 1")
        require(1 <= self.max_row_mb <= 1024, f"{key}.max_row_mb", self.max_row_mb, "from 1 to 1024")

    def _check_prompt(self, key: str) -> None:
        prompt = self.prompt
        is_function = prompt is not None and not is_template(prompt) and is_reference(prompt)
        expected = f"empty unless {key} is a function"
        require(is_function or not self.prompt_options, f"{key}_options", self.prompt_options, expected)
        if prompt is not None and not is_function:
            expected = "FILE.py:NAME, or a template that names a column, such as 'Solve: {question}'"
            require(named_columns(prompt), key, prompt, expected)
            expected = "in single quotes in YAML, where double ones make a control character of \\b and \\f"
            require(not re.search("[\b\f]", prompt), key, prompt, expected)

    def _check_toy(self, key: str) -> None:
        toy = self.toy
        require(self.path is None, f"{key}.path", self.path, "unset for toy. For a file, choose custom")
        require_choice(f"{key}.toy.task", toy.task, ("sort", "last_digit"))
        require(1 <= toy.digits <= 18, f"{key}.toy.digits", toy.digits, "from 1 to 18")
        require(toy.eval_tasks >= 1, f"{key}.toy.eval_tasks", toy.eval_tasks, "at least 1")
        require(
            1 <= toy.train_tasks <= 10**toy.digits - toy.eval_tasks,
            f"{key}.toy.train_tasks",
            toy.train_tasks,
            f"at least 1 and, with the {toy.eval_tasks} of {key}.toy.eval_tasks, "
            f"at most the {10**toy.digits} tasks that {toy.digits} digits allow",
        )


def _is_text_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
        "a".encode(name)
    except LookupError:
        return False
    return True
