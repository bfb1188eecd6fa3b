"""A source's rows as checked tasks."""

import re
from collections.abc import Collection, Iterator

from rlx.data.columns import BadRow
from rlx.data.config import DatasetConfig
from rlx.data.convert import Converter, Reading
from rlx.data.ledger import Ledger, open_ledger
from rlx.data.source import Source, open_source
from rlx.data.task import Task
from rlx.errors import RlxError

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# What spreadsheets make of 1/2, of a long number and, in much of the world, of 0.5.
_MANGLED = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d|\d[.,]\d+E\+\d+|-?(0,\d+|\d+,(\d\d?|\d{{4,}}))")


def all_tasks(cfg: DatasetConfig) -> Iterator[Task]:
    """Every row of every split. Duplicate ids are refused after the last row, so read to the end.

    Positions run on through test, validation, train and the other splits by name.
    """
    source = open_source(cfg, "dataset")
    for _, reading in Reader(source).read(source.splits, ids_span_splits=True):
        yield reading.task


class Reader:
    """Reads a source once, and remembers what the user should hear about it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._converter = Converter(source.cfg, source.key)
        self._first_reading: Reading | None = None
        self._first_skipped: str | None = None
        self._skipped = 0
        self._first_mangled: str | None = None
        self._mangled = 0
        # The first row that has an answer or tests (True), and the first that has neither (False).
        self._first_by_gradable: dict[bool, str] = {}

    def read(self, splits: Collection[str], ids_span_splits: bool = False) -> Iterator[tuple[str, Reading]]:
        """The rows of `splits`, each with its split."""
        source = self._source
        position = -1
        last = max(map(source.splits.index, splits))
        with open_ledger() as ids:
            for split in source.splits[: last + 1]:
                for place, row in source.rows(split):
                    position += 1
                    if split not in splits:
                        continue
                    try:
                        reading = self._converter.read(row, position)
                        self._check_gradable(reading.task, place)
                    except BadRow as cause:
                        self._skip(place, cause)
                        continue
                    _record_id(ids, "" if ids_span_splits else split, reading.task.id, place)
                    self._notice_mangled(reading.task.answer, place)
                    self._first_reading = self._first_reading or reading
                    yield split, reading
            self._refuse_duplicates(ids)
        if self._first_reading is None:
            why = f" The first was left out: {self._first_skipped}" if self._skipped else ""
            raise RlxError(f"{source.key}.path={source.label} has no usable rows.{why}")

    def notes(self) -> list[str]:
        source, first = self._source, self._first_reading
        if first is None or source.cfg.generated:
            return []
        parts = ", ".join(f"{part} from {column!r}" for part, column in first.columns.items())
        others = [column for column in first.task.row if column not in first.columns.values()]
        unseen = f" The model does not see {', '.join(map(repr, others))}." if others else ""
        notes = [f"{source.label}: {first.task.kind} tasks, with {parts}.{unseen}"]
        if self._mangled:
            notes.append(
                f"Check {self._mangled:,} answers that a spreadsheet may have rewritten as a date, a rounded "
                "number or with a decimal comma. They are graded as typed. "
                f"The first is {self._first_mangled}."
            )
        if self._skipped:
            notes.append(f"Left out {self._skipped:,} bad rows. The first is {self._first_skipped}")
        return notes

    def _skip(self, place: str, cause: BadRow) -> None:
        source = self._source
        if not source.cfg.skip_bad_rows:
            # A fault in the very first row is more likely the whole file's.
            hint = f" {source.key}.skip_bad_rows=true leaves such rows out." if self._first_reading else ""
            raise RlxError(f"{place}: {cause}{hint}") from cause
        self._skipped += 1
        self._first_skipped = self._first_skipped or f"{place}: {cause}"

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

    def _refuse_duplicates(self, ids: Ledger) -> None:
        if repeat := ids.first_repeat():
            (first, _), (second, task_id) = (
                note.decode(errors="surrogatepass").split("\0") for note in repeat
            )
            raise RlxError(
                f"{second}: duplicate id {task_id}, first used at {first}. Give each row its own id, "
                f"or set {self._source.key}.columns.id=\"''\" to number the rows by position."
            )


def _record_id(ids: Ledger, scope: str, task_id: str | int, place: str) -> None:
    # The key is text, since 7 and "7" are one id to whoever types it.
    key, note = f"{scope}\0{task_id}", f"{place}\0{task_id!r}"
    ids.add(key.encode(errors="surrogatepass"), note.encode(errors="surrogatepass"))
