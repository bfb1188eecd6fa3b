"""Which of a row's columns hold which part of a task."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from rlx.data.config import ColumnsConfig
from rlx.data.records import Row

# For each part, the first of its names that a row has is used. A dot reaches into an object.
USUAL_NAMES = {
    "id": ("query_id", "id", "qid", "task_id"),
    "question": (
        *("messages", "question", "problem", "prompt", "query", "instruction"),
        *("problem_statement", "conversations", "conversation", "text", "input"),
    ),
    "answer": (
        *("ground_truth_answer", "final_answer", "answer", "ground_truth", "reward_model.ground_truth"),
        *("gold_answer", "gold", "correct_answer", "expected_answer", "reference_answer", "target", "label"),
    ),
    "solution": ("solution", "canonical_solution", "code", "completion", "response", "output"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "tests": ("test_list", "tests", "test", "test_cases", "unit_tests", "input_output", "test_input"),
    "test_output": ("test_output",),
    "entry_point": ("entry_point",),
    "setup": ("test_setup_code", "test_imports"),
    "time_limit": ("test_time_limit",),
    "prefix": ("prefix",),
    "starter_code": ("starter_code",),
    "system": ("system", "system_prompt"),
    # What an `instruction` applies to.
    "input": ("input",),
    "split": ("split",),
}
# For other parts a blank cell is not made up for by a later name, which may mean something else.
_ANY_FILLED = ("id", "tests", "setup")


class BadRow(Exception):
    """A row makes no task. The message is the cause and its remedy; the catcher adds the place."""


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Task ID`, `task-id` and `taskId` are all `task_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.strip().lstrip("\ufeff#").strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == [] or value == {}


class Columns:
    """The usual names, overridden by the user's settings."""

    def __init__(self, cfg: ColumnsConfig, key: str) -> None:
        self.key = key
        self.chosen: dict[str, str] = {part: name for part, name in asdict(cfg).items() if name is not None}
        taken = {plain_name(name) for name in self.chosen.values()}
        self._names = {
            part: tuple(name for name in names if name not in taken) for part, names in USUAL_NAMES.items()
        }
        self._names |= {part: (name,) if name else () for part, name in self.chosen.items()}
        self._match = lru_cache(maxsize=64)(self._match_uncached)

    def reads(self, part: str) -> bool:
        return self.chosen.get(part) != ""

    def parts_among(self, header: Iterable[str]) -> set[str]:
        parts = set(self._match_uncached(tuple(header)))
        # A preference pair may hold its own question.
        return parts | {"question"} if {"chosen", "rejected"} <= parts else parts

    def cells(self, row: Row) -> "Cells":
        values: dict[str, Any] = {}
        names: dict[str, str] = {}
        for part, paths in self._match(tuple(row)).items():
            filled = [(path, value) for path in paths if not is_blank(value := _follow(row, path))]
            if filled and (part in _ANY_FILLED or filled[0][0] == paths[0]):
                values[part] = filled[0][1]
                _refuse_twins(filled)
            names[part] = ".".join(filled[0][0] if part in values else paths[0])
        for part, name in self.chosen.items():
            if name and part not in names:
                raise BadRow(
                    f"{self.key}.columns.{part}={name} is not one of its columns ({', '.join(row)})."
                )
        return Cells(values, names)

    def _match_uncached(self, header: tuple[str, ...]) -> dict[str, list[tuple[str, ...]]]:
        found: dict[str, list[tuple[str, ...]]] = {}
        for part, names in self._names.items():
            for name in names:
                outer, *inner = name.split(".")
                if part in self.chosen and name in header:
                    paths: list[tuple[str, ...]] = [(name,)]
                else:
                    paths = [(column,) for column in header if plain_name(column) == plain_name(name)]
                    paths = paths or [(c, *inner) for c in header if plain_name(c) == plain_name(outer)]
                if paths:
                    found.setdefault(part, []).extend(paths)
        return found


class Cells:
    """One row by part: `values` has the filled cells, and `names` the column of every part present."""

    def __init__(self, values: dict[str, Any], names: dict[str, str]) -> None:
        self.values = values
        self.names = names

    def text(self, part: str) -> str:
        value = self.values.get(part, "")
        if not isinstance(value, str):
            raise BadRow(f"its {self.names[part]!r} must be text, not {brief(value)}.")
        return value


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _follow(row: Row, path: tuple[str, ...]) -> Any:
    value: Any = row
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _refuse_twins(filled: list[tuple[tuple[str, ...], Any]]) -> None:
    (first, value), *others = filled
    for other, other_value in others:
        if plain_name(other[0]) == plain_name(first[0]) and other_value != value:
            raise BadRow(f"its columns {first[0]!r} and {other[0]!r} differ only in spelling. Rename one.")
