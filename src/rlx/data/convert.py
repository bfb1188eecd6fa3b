"""A row as a task. One recogniser serves the named datasets and the user's own."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import cast

from rlx.data.answers import boxed_solution, final_answer, is_bare, marked_answer, solutions, typed_answers
from rlx.data.cells import BadRow, as_number, as_typed, is_scalar, structure_if_any
from rlx.data.choices import AnswerKey, Choices, read_choices
from rlx.data.code_tasks import CODE_PARTS, code_solution, holds_tests, read_tests, shown_question
from rlx.data.columns import Cells, Columns
from rlx.data.config import DatasetConfig
from rlx.data.conversation import Conversation, read_conversation, with_context
from rlx.data.gym import gym_puzzle
from rlx.data.layouts import OPEN_ANSWER_COLUMNS
from rlx.data.own_prompt import OwnPrompt
from rlx.data.pairs import Pair, read_pair
from rlx.data.puzzles import read_puzzle
from rlx.data.records import GarbledRow, Row
from rlx.data.splits import usual_split
from rlx.data.task import GYM, PUZZLES, CodeTests, Kind, Task

_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0)?")


@dataclass(frozen=True)
class Reading:
    """A task, and what else its row says."""

    task: Task
    # What the user turns ask, before any tests or prompt are added. Equal questions are one question.
    question: str
    # The column that gave each part of the task.
    columns: dict[str, str]
    # The row's columns that were read.
    used: set[str]
    # The split that the row puts itself in, if any.
    split: str | None


@dataclass
class _Reference:
    """What a completion is compared with."""

    solution: str | None = None
    # The answer, and then its other spellings.
    answers: list[str] = field(default_factory=list)


class Converter:
    def __init__(self, cfg: DatasetConfig, key: str, needs_question: bool = True) -> None:
        self._cfg = cfg
        self._key = key
        self._columns = Columns(cfg, key, needs_question)
        self._answer_key = AnswerKey(cfg.choice_answers, key)
        self._prompt = None if cfg.prompt is None else OwnPrompt(cfg, key)

    def read(self, row: Row, position: int) -> Reading:
        if isinstance(row, GarbledRow):
            raise BadRow(row.fault)
        cells = self._columns.cells(row)
        if self._cfg.kind in (*PUZZLES, GYM):
            return self._puzzle(cells, row, position)
        pair = read_pair(cells, self._key)
        chat = self._conversation(cells, row, pair)
        tests = self._tests(cells, chat.question, row)
        cells.forget(*(("choices",) if tests else CODE_PARTS))
        choices = read_choices(cells, self._key)
        own_columns = self._prompt.columns(row) if self._prompt else set()
        question = self._complete(chat, cells, choices, own_columns)
        if tests and chat.turns:
            shown = 0 if own_columns & cells.columns("tests") else self._cfg.shown_tests
            starter = "" if own_columns & cells.columns("starter_code") else cells.text("starter_code")
            chat.question = shown_question(chat.question, chat.prefix, tests, starter, shown)
        if self._prompt:
            texts = dict.fromkeys(cells.columns("choices"), str(choices)) if choices else {}
            turns = self._prompt.turns(row, chat.turns, texts if len(texts) == 1 else {})
            chat.replace(turns, cells, self._prompt.key)
            question = question or chat.asked
        elif not chat.turns:
            # The environment asks, and only the whole row tells one of its problems from another.
            chat.turns = [{"role": "user", "content": ""}]
            question = json.dumps(row, sort_keys=True, default=str)

        reference = self._reference(cells, chat, tests, choices, row)
        answer = next(iter(reference.answers), None)
        task = Task(
            id=_id(cells, position),
            kind=self._kind(tests, answer),
            messages=chat.turns,
            prefix=chat.prefix,
            answer=answer,
            spellings=reference.answers[1:],
            choices=choices.texts if choices else [],
            tolerance=None if tests else _tolerance(cells),
            tests=tests,
            solution=reference.solution,
            chosen=pair.chosen if pair else None,
            rejected=pair.rejected if pair else None,
            row=row,
            question_column=min(cells.columns("question"), default=""),
            own_prompt=self._prompt is not None,
        )
        used = cells.columns(*cells.names) | own_columns
        return Reading(task, question, cells.names, used, self._split(cells, task.id))

    def _puzzle(self, cells: Cells, row: Row, position: int) -> Reading:
        puzzle = gym_puzzle(row) if self._cfg.kind == GYM else read_puzzle(self._cfg, self._key, cells, row)
        chat = Conversation([{"role": "user", "content": puzzle.question}])
        if self._prompt:
            chat.replace(self._prompt.turns(row, chat.turns, {}), cells, self._prompt.key)
        task = Task(
            id=_id(cells, position),
            kind=cast(Kind, self._cfg.kind),
            messages=chat.turns,
            prefix=chat.prefix,
            answer=puzzle.answer,
            givens=puzzle.givens,
            solution=puzzle.solution.removeprefix(chat.prefix) or None,
            row=row,
            own_prompt=self._prompt is not None,
        )
        return Reading(
            task, puzzle.key, cells.names, cells.columns(*cells.names), self._split(cells, task.id)
        )

    def _conversation(self, cells: Cells, row: Row, pair: Pair | None) -> Conversation:
        try:
            return read_conversation(cells, row, pair, self._key)
        except BadRow:
            has_to_ask = self._columns.needs_question or "question" in cells.names
            if self._prompt.needs_question if self._prompt else has_to_ask:
                raise
        # The user's prompt or environment makes the question from other columns.
        cells.forget("question")
        return Conversation([], prefix=cells.text("prefix"))

    def _complete(self, chat: Conversation, cells: Cells, choices: Choices | None, own: set[str]) -> str:
        """Add the context and the options, unless the user's prompt does. Returns all that is asked."""
        if not chat.turns:
            return ""
        bare, chosen = chat.question, "context" in self._columns.chosen
        listed = "" if choices is None or choices.are_in(chat.asked) else f"\n{choices}"
        with_all = with_context(chat, cells, chosen)
        chat.question = with_all + listed
        asked = chat.asked
        chat.question = bare if own & cells.columns("context") else with_all
        chat.question += "" if own & cells.columns("choices") else listed
        return asked

    def _tests(self, cells: Cells, question: str, row: Row) -> CodeTests | None:
        kind = self._cfg.kind
        if kind in ("math", "text") or not self._columns.reads("tests"):
            return None
        may_move = "tests" not in cells.values and "answer" not in self._columns.chosen
        if may_move and holds_tests(cells.values.get("answer")):
            cells.move("answer", "tests")
            try:
                return read_tests(cells, question)
            except BadRow as cause:
                raise BadRow(
                    f"{cause} If only your own reward reads it, set {self._key}.kind=text."
                ) from cause
        if "tests" in cells.values:
            try:
                return read_tests(cells, question)
            except BadRow as cause:
                if "answer" not in cells.values:
                    raise
                raise BadRow(f"{cause} To grade by the answer, set {self._key}.kind=math.") from cause
        # In a file of both code and maths, a row may have an answer instead.
        if kind is None and ("tests" not in cells.names or "answer" in cells.values):
            return None
        raise self._missing("tests", cells, row)

    def _reference(
        self, cells: Cells, chat: Conversation, tests: CodeTests | None, choices: Choices | None, row: Row
    ) -> _Reference:
        worked = solutions(cells) or ([chat.reply] if chat.reply else [])
        reference = _Reference(worked[0] if worked else None)
        if (
            not tests
            and self._columns.reads("answer")
            and self._cfg.kind not in ("code", "function", "stdio")
        ):
            reference = self._answer(cells, worked, choices, row)
        if solution := reference.solution:
            solution = solution.removeprefix(chat.prefix) if not tests else solution
            if tests:
                solution = code_solution(solution, chat.prefix, tests)
            elif reference.answers and self._cfg.kind != "text":
                boxed = boxed_solution(solution, reference.answers[0])
                # After a prefix, the space that a solution begins with is part of the text.
                solution = solution[: len(solution) - len(solution.lstrip())] * bool(chat.prefix) + boxed
            reference.solution = solution
        return reference

    def _answer(self, cells: Cells, worked: list[str], choices: Choices | None, row: Row) -> _Reference:
        """The answer and the worked solution, either of which may be found inside the other."""
        verbatim = self._cfg.kind == "text"
        solution, value = worked[0] if worked else None, cells.values.get("answer")
        column = cells.names.get("answer") or cells.names.get("solution") or cells.names.get("question", "")
        if column in OPEN_ANSWER_COLUMNS and not _is_readable(value):
            cells.forget("answer")
        answers: list[str] = []
        if choices and "answer" in cells.values and not (isinstance(value, str) and marked_answer(value)):
            value = structure_if_any(value)
            return _Reference(solution, [self._answer_key.letters(value, choices, column)])
        if "answer" in cells.values:
            typed = typed_answers(cells, self._key)
            marked = [None if verbatim else marked_answer(text) for text in typed]
            answers = [found or text for found, text in zip(marked, typed, strict=True)]
            solution = solution or (typed[0] if marked[0] else None)
        elif solution and "answer" not in cells.names:
            # Several bare answers are spellings of one. Several worked solutions may well disagree.
            alike = worked if all(map(is_bare, worked)) and not verbatim else worked[:1]
            if verbatim or final_answer(solution) or is_bare(solution):
                answers = [(None if verbatim else final_answer(text)) or text.strip() for text in alike]
        if not answers and ("answer" in cells.names or self._cfg.kind == "math"):
            raise self._missing("answer", cells, row)
        if choices and answers:
            answers = [self._answer_key.letters(answers[0], choices, column)]
        return _Reference(solution, list(dict.fromkeys(answers)))

    def _missing(self, part: str, cells: Cells, row: Row) -> BadRow:
        setting = f"{self._key}.columns.{part}"
        if part in cells.names:
            problem = f"its {cells.names[part]!r} is empty. Fill it in"
        else:
            problem = (
                f"it has no {part}, which {self._key}.kind={self._cfg.kind} needs. "
                f"Its columns are {', '.join(row)}. Set {setting}=NAME"
            )
        return BadRow(f"{problem}, or set {setting}=\"''\" if your reward needs no {part}.")

    def _kind(self, tests: CodeTests | None, answer: str | None) -> Kind:
        wanted = self._cfg.kind
        if tests is None:
            return cast(Kind, "function" if wanted == "code" else wanted or ("math" if answer else "text"))
        found: Kind = "stdio" if tests.inputs else "function"
        if wanted not in (None, "code", found):
            raise BadRow(f"its tests are of the kind {found}, but {self._key}.kind={wanted}. Change that.")
        return found

    def _split(self, cells: Cells, task_id: str | int) -> str | None:
        number = _WHOLE_NUMBER.fullmatch(str(task_id))
        if self._cfg.id_splits and "id" in cells.values and number:
            ranges = self._cfg.id_splits.items()
            return next((name for name, (first, last) in ranges if first <= int(number[1]) <= last), None)
        return usual_split(str(cells.values["split"])) if "split" in cells.values else None


def _id(cells: Cells, position: int) -> str | int:
    value = cells.values.get("id", position)
    # pandas turns a column of whole numbers with a gap into floats.
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    return as_typed(value, cells.names["id"]).strip()


def _is_readable(answer: object) -> bool:
    return not isinstance(answer, dict) and (not isinstance(answer, list) or all(map(is_scalar, answer)))


def _tolerance(cells: Cells) -> float | None:
    """A column of that name may hold anything in a file that is not about numbers."""
    tolerance = as_number(cells.values.get("tolerance"))
    if 0 <= tolerance < math.inf:
        return tolerance
    cells.forget("tolerance")
    return None
