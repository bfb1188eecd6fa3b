"""Rows of CSV and TSV files. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from rlx.data.cells import brief
from rlx.data.columns import Columns
from rlx.data.config import DatasetConfig
from rlx.data.layouts import USUAL_NAMES
from rlx.data.limits import RowLimit
from rlx.data.records import Row
from rlx.data.text import Text
from rlx.errors import RlxError

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 50
_LONGEST_HEADER = 1 << 16
# How spreadsheets are told to keep a leading zero: ="007".
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def delimited_rows(
    text: Text, cfg: DatasetConfig, columns: Columns, limit: RowLimit
) -> Iterator[tuple[str, Row]]:
    # Our own limit must strike first, though it does not count the lines read while looking for the header.
    longest = 2 * limit.characters + _LINES_SEARCHED_FOR_HEADER * _LONGEST_HEADER
    csv.field_size_limit(max(csv.field_size_limit(), longest))
    lines = _Lines(text, limit)
    top = []
    for line in islice(lines, _LINES_SEARCHED_FOR_HEADER):
        top.append(line)
        if len(line) > _LONGEST_HEADER:
            break
    if not any(line.strip() for line in top):
        return
    header_index, delimiter, header = _find_header(top, text, cfg, columns)
    quote = '"' if cfg.quoting else None
    body = chain(top[header_index + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    shape = _Shape(header, delimiter)
    while True:
        lines.start_row(header_index + 2 + reader.line_num)
        try:
            cells = [_clean(cell) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise RlxError(
                f"{lines.place}: a quoted cell does not end properly ({error}). Double the quotes inside "
                f"a cell, or set {columns.key}.quoting=false if this file's quotes are plain text."
            ) from error
        # Files joined by `cat` repeat their header.
        if any(cells) and cells != header:
            yield lines.place, shape.row(cells, lines.place)


class _Lines:
    """The file's lines, stopping a row that runs past the limit."""

    def __init__(self, text: Text, limit: RowLimit) -> None:
        self._text = text
        self._limit = limit
        self._count = 0
        self._row_size = 0
        self.place = ""

    def start_row(self, line: int) -> None:
        self.place = f"{self._text.path}, line {line}"
        self._row_size = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._text.readline(self._limit.characters + 1)
        if not line:
            raise StopIteration
        self._count += 1
        # While the header is being looked for, each line counts alone.
        self._row_size = self._row_size + len(line) if self.place else len(line)
        if self._row_size > self._limit.characters:
            raise self._limit.exceeded(self.place or f"{self._text.path}, line {self._count}")
        return line


def _find_header(
    top: list[str], text: Text, cfg: DatasetConfig, columns: Columns
) -> tuple[int, str, list[str]]:
    """The first line that names a question column and another part of a task, or else only the former."""
    by_suffix = "\t" if ".tsv" in text.path.name.lower() else ","
    sure, unsure, firsts = [], [], []
    for delimiter in dict.fromkeys(cfg.delimiter or by_suffix + _DELIMITERS):
        widest = 0
        for index, line in enumerate(top):
            split = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
            cells = [_clean(cell) for cell in next(split)]
            parts = columns.parts_among(cells)
            filled = sum(map(bool, cells))
            if "question" in parts and parts - {"question", "input"}:
                sure.append((index, delimiter, cells))
            # Below a line as wide as itself, it may be a row that happens to say `text` or `problem`.
            elif "question" in parts and (widest < filled or widest == 1):
                unsure.append((index, delimiter, cells))
            if filled and not widest:
                firsts.append((index, delimiter, cells))
            widest = max(widest, filled)
    if not (sure or unsure or columns.needs_question):
        # An environment's columns may have any names.
        unsure = sorted(firsts, key=lambda found: -len(found[2]))[:1]
    if not (sure or unsure):
        first = next(line.strip() for line in top if line.strip())
        wanted = columns.chosen.get("question") or ", ".join(USUAL_NAMES["question"])
        raise RlxError(
            f"{text.path}: no header line names a question column ({wanted}). The file starts with "
            f"{brief(first)}. Add a header, or set {columns.key}.columns.question=NAME "
            f"and, for an unusual separator, {columns.key}.delimiter."
        )
    index, delimiter, header = min(sure or unsure, key=lambda found: found[0])
    [(name, count)] = Counter(filter(None, header)).most_common(1)
    if count > 1:
        raise RlxError(f"{text.path}, line {index + 1}: {count} columns are named {name!r}. Rename them.")
    return index, delimiter, header


def _clean(cell: str) -> str:
    cell = cell.removeprefix("\ufeff")
    # In a cell of several lines the spaces may be a program's indentation.
    if "\n" in cell:
        return cell
    cell = cell.strip().removesuffix("\x1a")
    formula = _TEXT_FORMULA.fullmatch(cell)
    return formula[1] if formula else cell


class _Shape:
    """Holds every row to one width, since a missing or extra separator shifts cells into other columns."""

    def __init__(self, header: list[str], delimiter: str) -> None:
        self._header = header
        self._named = max(index for index, name in enumerate(header) if name) + 1
        self._advice = f"Complete the row, and quote cells that contain {delimiter!r}."
        # Some writers end every row with a separator, but not the header.
        self._first: tuple[int, str] | None = None

    def row(self, cells: list[str], place: str) -> Row:
        width, first_place = self._first = self._first or (len(cells), place)
        if len(cells) < self._named or any(cells[self._named :]):
            expected = f"the header names {self._named}"
        elif len(cells) != width:
            expected = f"{first_place} has {width}"
        else:
            return {name: cell for name, cell in zip(self._header, cells, strict=False) if name}
        raise RlxError(
            f"{place}: the row has {len(cells)} cells, but {expected}: {brief(cells)}. {self._advice}"
        )
