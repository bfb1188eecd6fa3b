"""A row as a task. One recogniser serves the named datasets and the user's own."""

import re
from dataclasses import dataclass
from typing import cast

from rlx.data.cells import as_typed, boxed_solution, chat_turns, final_answer, is_bare
from rlx.data.code_tasks import code_solution, read_tests, shown_question
from rlx.data.columns import USUAL_NAMES, BadRow, Cells, Columns, brief, is_blank, plain_name
from rlx.data.config import DatasetConfig
from rlx.data.layout import usual_split
from rlx.data.pairs import Pair, Turns, read_pair
from rlx.data.records import Row
from rlx.data.task import CodeTests, Kind, Task

_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0)?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


@dataclass(frozen=True)
class Reading:
    """A task, and what else its row says."""

    task: Task
    # What the user turns ask, before any tests are shown with it. Equal questions are one question.
    question: str
    # The column that gave each part of the task.
    columns: dict[str, str]
    # The split that the row puts itself in, if any.
    split: str | None


class Converter:
    def __init__(self, cfg: DatasetConfig, key: str) -> None:
        self._cfg = cfg
        self._key = key
        self._columns = Columns(cfg.columns, key)

    def read(self, row: Row, position: int) -> Reading:
        cells = self._columns.cells(row)
        pair = read_pair(cells, self._key)
        messages, reply = self._conversation(cells, row) if pair is None else self._before(pair, cells, row)
        question = "\n".join(turn["content"] for turn in messages if turn["role"] == "user")
        prefix = cells.text("prefix")
        solution = reply
        if "solution" in cells.values:
            solution = as_typed(cells.values["solution"], cells.names["solution"])
        answer = None
        if tests := self._tests(cells, messages[-1]["content"], row):
            last = messages[-1]
            last["content"] = shown_question(last["content"], prefix, tests, cells, self._cfg.shown_tests)
            solution = solution and code_solution(solution, prefix, tests)
        elif self._columns.reads("answer") and self._cfg.kind not in ("code", "function", "stdio"):
            answer, solution = self._answer(cells, solution, row)
        kind = self._kind(tests, answer)
        if kind == "math" and solution and answer:
            solution = boxed_solution(solution, answer)
        task = Task(
            id=_id(cells, position),
            kind=kind,
            messages=messages,
            prefix=prefix,
            answer=answer,
            tests=tests,
            solution=solution,
            chosen=pair.chosen if pair else None,
            rejected=pair.rejected if pair else None,
            row=row,
        )
        return Reading(task, question, cells.names, self._split(cells, task.id))

    def _before(self, pair: Pair, cells: Cells, row: Row) -> tuple[Turns, str | None]:
        """The turns that a pair replies to."""
        _require_characters(pair.chosen, cells.names["chosen"])
        _require_characters(pair.rejected, cells.names["rejected"])
        if not pair.prompt:
            return self._conversation(cells, row)
        earlier = chat_turns(cells.values.get("question"), cells.names.get("question", "")) or []
        cells.names["question"], cells.values["question"] = cells.names["chosen"], pair.prompt_after(earlier)
        return self._conversation(cells, row)

    def _conversation(self, cells: Cells, row: Row) -> tuple[Turns, str | None]:
        """The turns that the model is given, and the reply that followed them in the row."""
        if "question" not in cells.names:
            raise BadRow(
                f"it has no question column. Its columns are {', '.join(row)}; the usual names are "
                f"{', '.join(USUAL_NAMES['question'])}. Set {self._key}.columns.question=NAME."
            )
        column = cells.names["question"]
        if "question" not in cells.values:
            raise BadRow(f"its {column!r} is empty. Fill in the question or remove the row.")
        messages = chat_turns(cells.values["question"], column)
        if messages is None:
            question = as_typed(cells.values["question"], column)
            if plain_name(column) != "instruction":
                cells.names.pop("input", None)
            elif "input" in cells.values:
                question += "\n\n" + as_typed(cells.values["input"], cells.names["input"])
            messages = [{"role": "user", "content": question}]
        if "system" in cells.values and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": cells.text("system")})
        # Left in the prompt, the reply would give the answer away.
        reply = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
        if not messages or messages[-1]["role"] != "user" or is_blank(messages[-1]["content"]):
            raise BadRow(f"its {column!r} must end with a user's question, or that and one reply.")
        for turn in messages:
            _require_characters(turn["content"], column)
        return messages, None if is_blank(reply) else reply

    def _tests(self, cells: Cells, question: str, row: Row) -> CodeTests | None:
        kind = self._cfg.kind
        if kind in ("math", "text") or not self._columns.reads("tests"):
            return None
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

    def _answer(self, cells: Cells, solution: str | None, row: Row) -> tuple[str | None, str | None]:
        """The answer and the worked solution, either of which may be found inside the other."""
        verbatim = self._cfg.kind == "text"
        if "answer" in cells.values:
            typed = self._typed_answer(cells)
            # The last box of `\boxed{1}, \boxed{2}` is only half of the answer.
            is_list = typed.count("\\boxed") > 1 and is_bare(typed)
            marked = None if verbatim or is_list else final_answer(typed)
            return (typed, solution) if marked is None else (marked, solution or typed)
        if solution and "answer" not in cells.names:
            marked = None if verbatim else final_answer(solution)
            if marked or verbatim or is_bare(solution):
                return marked or solution.strip(), solution
        if "answer" in cells.names or self._cfg.kind == "math":
            raise self._missing("answer", cells, row)
        return None, solution

    def _typed_answer(self, cells: Cells) -> str:
        value, column = cells.values["answer"], cells.names["answer"]
        if isinstance(value, list) and len(value) == 1:
            [value] = value
        if isinstance(value, list | dict) or is_blank(value):
            raise BadRow(
                f"its {column!r} must be one text or number, not {brief(value)}. If only your own reward "
                f"reads it, set {self._key}.columns.answer=\"''\"."
            )
        typed = as_typed(value, column).strip()
        if _SPREADSHEET_ERROR.fullmatch(typed):
            raise BadRow(f"its {column!r} is the spreadsheet error {typed}. Type the answer in.")
        return typed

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


def _require_characters(text: str, column: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise BadRow(f"its {column!r} holds half of a character, {half!r}. Remove it.") from error
