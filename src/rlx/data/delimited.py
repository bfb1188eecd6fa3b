"""Rows of CSV and TSV files. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from rlx.data.columns import USUAL_NAMES, Columns, brief
from rlx.data.config import DatasetConfig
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
    csv.field_size_limit(max(csv.field_size_limit(), limit.characters + 1))
    lines = _Lines(text, limit)
    top = list(islice(lines, _LINES_SEARCHED_FOR_HEADER))
    if not any(line.strip() for line in top):
        return
    header_index, delimiter, header = _find_header(top, text, cfg, columns)
    quote = '"' if cfg.quoting else None
    body = chain(top[header_index + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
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
            yield lines.place, _row(header, cells, delimiter, lines.place)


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
    """The first line that names a question column and something else, or else only a question column."""
    by_suffix = "\t" if ".tsv" in text.path.name.lower() else ","
    found = []
    for index, line in enumerate(top):
        for delimiter in cfg.delimiter or by_suffix + _DELIMITERS:
            split = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
            header = [_clean(cell) for cell in next(split)]
            if "question" in columns.parts_among(header):
                known = sum(bool(columns.parts_among([name])) for name in header)
                found.append((index, delimiter, header, known))
    if not found:
        first = next(line.strip() for line in top if line.strip())
        wanted = columns.chosen.get("question") or ", ".join(USUAL_NAMES["question"])
        raise RlxError(
            f"{text.path}: no header line names a question column ({wanted}). The file starts with "
            f"{brief(first)}. Add a header, or set {columns.key}.columns.question=NAME "
            f"and, for an unusual separator, {columns.key}.delimiter."
        )
    index, delimiter, header, _ = max(found, key=lambda match: (match[3] > 1, -match[0], match[3]))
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


def _row(header: list[str], cells: list[str], delimiter: str, place: str) -> Row:
    width = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < width or any(cells[width:]):
        remedy = "Complete or remove it" if len(cells) < width else f"Quote cells that contain {delimiter!r}"
        raise RlxError(
            f"{place}: the header has {width} columns, but this row has {len(cells)}: "
            f"{brief(cells)}. {remedy}."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
