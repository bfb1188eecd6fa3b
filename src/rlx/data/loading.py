"""A source's rows as checked tasks."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from rlx.data.cells import BadRow
from rlx.data.config import DatasetConfig
from rlx.data.convert import Converter, Reading
from rlx.data.duplicates import SeenKeys, seen_keys
from rlx.data.puzzles import Unwanted
from rlx.data.source import Source, open_source
from rlx.data.task import Task
from rlx.errors import RlxError

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# What spreadsheets make of 1/2, of a long number and, in much of the world, of 0.5.
_MANGLED = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d|\d[.,]\d+E\+\d+|-?(0,\d+|\d+,(\d\d?|\d{{4,}}))")
_LISTED = 20


@dataclass(frozen=True)
class Dropped:
    """A row that made no task."""

    # Its dataset's place in the settings.
    key: str
    # Its file, and its line or row.
    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def all_tasks(cfg: DatasetConfig) -> Iterator[Task]:
    """Every row of every split. Duplicate ids are refused after the last row, so read to the end.

    Positions run on through test, validation, train and the other splits by name.
    """
    source = open_source(cfg, "dataset")
    for _, reading in Reader(source).read(source.splits, ids_span_splits=True):
        yield reading.task


class Reader:
    """Reads a source once, and remembers what the user should hear about it."""

    def __init__(self, source: Source, name: str | None = None) -> None:
        """`name` is the set's among `datasets` or `eval.datasets`."""
        # The first few rows that were left out, and how many there were.
        self.dropped: list[Dropped] = []
        self.dropped_count = 0
        self._source = source
        self._name = name
        self._converter = Converter(source.cfg, source.key, source.needs_question)
        self._first_reading: Reading | None = None
        self._first_mangled: str | None = None
        self._mangled = 0
        self._unwanted: Counter[str] = Counter()
        # The first row that has an answer or tests (True), and the first that has neither (False).
        self._first_by_gradable: dict[bool, str] = {}

    def read(self, splits: Collection[str], ids_span_splits: bool = False) -> Iterator[tuple[str, Reading]]:
        """The rows of `splits`, each with its split."""
        source = self._source
        position, kept = -1, 0
        last = max(map(source.splits.index, splits))
        with seen_keys() as ids:
            for split in source.splits[: last + 1]:
                for place, row in source.rows(split):
                    position += 1
                    if split not in splits:
                        continue
                    try:
                        reading = self._converter.read(row, position)
                        self._check_gradable(reading.task, place)
                    except Unwanted as setting:
                        self._unwanted[str(setting)] += 1
                        continue
                    except BadRow as cause:
                        self._skip(place, cause)
                        continue
                    _record_id(ids, "" if ids_span_splits else split, reading.task.id, place)
                    self._notice_mangled(reading.task.answer, place)
                    self._first_reading = self._first_reading or reading
                    kept += 1
                    if self._name:
                        reading = replace(reading, task=replace(reading.task, dataset=self._name))
                    yield split, reading
            self._refuse_duplicates(ids)
        self._refuse_many_bad_rows(kept)
        if self._first_reading is None:
            why = f" The first was left out: {self.dropped[0]}" if self.dropped else ""
            why += "".join(f" Check {setting}." for setting in self._unwanted)
            if source.cfg.generated:
                raise RlxError(
                    f"No problems could be generated with the sizes in {source.key}.{source.cfg.kind}."
                )
            raise RlxError(f"{source.key}.path={source.label} has no usable rows.{why}")

    def notes(self) -> list[str]:
        source, first = self._source, self._first_reading
        if first is None or source.cfg.generated:
            return []
        parts = ", ".join(f"{part} from {column!r}" for part, column in first.columns.items())
        others = [column for column in first.task.row if column not in first.used]
        unseen = f" The model does not see {', '.join(map(repr, others))}." if others else ""
        if first.task.own_prompt:
            parts = ", ".join(filter(None, [f"the prompt from {source.key}.prompt", parts]))
        elif not first.task.question:
            parts, unseen = "no question, so the environment must write the prompt", ""
        notes = [f"{source.label}: {first.task.kind} tasks, with {parts}.{unseen}"]
        if first.task.own_prompt and first.task.kind == "math" and "box" not in first.task.question.lower():
            notes.append(
                f"{source.key}.prompt does not ask for \\boxed{{}}, where the maths reward looks for "
                f"the answer. Ask for it, unless you have your own reward or set {source.key}.kind=text."
            )
        if self._mangled:
            notes.append(
                f"Check {self._mangled:,} answers that a spreadsheet may have rewritten as a date, a rounded "
                "number or with a decimal comma. They are graded as typed. "
                f"The first is {self._first_mangled}."
            )
        notes += [f"{setting} leaves out {count:,} rows." for setting, count in self._unwanted.items()]
        if count := self.dropped_count:
            places = "; ".join(row.place for row in self.dropped[1:4]) + "; ..." * (count > 4)
            notes.append(
                f"Left out {count:,} bad row{'s' * (count > 1)} of {source.label}. "
                f"{'The first' if places else 'It'} is {self.dropped[0]}{places and f' The others: {places}'}"
            )
        return notes

    def _skip(self, place: str, cause: BadRow) -> None:
        source = self._source
        if not (source.cfg.skip_bad_rows or source.cfg.max_bad_share):
            # A fault in the very first row is more likely the whole file's.
            hint = f" {source.key}.skip_bad_rows=true leaves such rows out." if self._first_reading else ""
            raise RlxError(f"{place}: {cause}{hint}") from cause
        self.dropped_count += 1
        if len(self.dropped) < _LISTED:
            self.dropped.append(Dropped(source.key, place, str(cause)))

    def _refuse_many_bad_rows(self, kept: int) -> None:
        cfg, key, bad = self._source.cfg, self._source.key, self.dropped_count
        if not cfg.skip_bad_rows and bad > cfg.max_bad_share * (bad + kept):
            hint = f" {key}.skip_bad_rows=true leaves them out." if kept else ""
            raise RlxError(
                f"{self.dropped[0]} {bad:,} of the {bad + kept:,} rows make no task, which is more than "
                f"{key}.max_bad_share={cfg.max_bad_share} allows.{hint}"
            )

    def _notice_mangled(self, answer: str | None, place: str) -> None:
        if answer and _MANGLED.fullmatch(answer):
            self._mangled += 1
            self._first_mangled = self._first_mangled or f"{answer!r} at {place}"

    def _check_gradable(self, task: Task, place: str) -> None:
        """A file may have no answers at all, but one with a few missing is damaged."""
        gradable = task.answer is not None or task.tests is not None
        first = self._first_by_gradable
        remedy = f"Add them, or set {self._source.key}.columns.answer=\"''\" if your reward needs no answer."
        if not gradable and True in first:
            raise BadRow(f"it has no answer or tests, unlike {first[True]}. {remedy}")
        if gradable and False in first:
            raise RlxError(f"{first[False]}: it has no answer or tests, unlike {place}. {remedy}")
        first.setdefault(gradable, place)

    def _refuse_duplicates(self, ids: SeenKeys) -> None:
        if repeat := ids.first_repeat():
            (first, _), (second, task_id) = (
                note.decode(errors="surrogatepass").split("\0") for note in repeat
            )
            raise RlxError(
                f"{second}: duplicate id {task_id}, first used at {first}. Give each row its own id, "
                f"or set {self._source.key}.columns.id=\"''\" to number the rows by position."
            )


def _record_id(ids: SeenKeys, scope: str, task_id: str | int, place: str) -> None:
    # The key is text, since 7 and "7" are one id to whoever types it.
    key, note = f"{scope}\0{task_id}", f"{place}\0{task_id!r}"
    ids.add(key.encode(errors="surrogatepass"), note.encode(errors="surrogatepass"))
