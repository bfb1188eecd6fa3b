"""The rows of one data file, in whichever format it is."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from rlx.data.cells import is_blank
from rlx.data.columns import Columns
from rlx.data.config import DatasetConfig
from rlx.data.delimited import delimited_rows
from rlx.data.limits import RowLimit
from rlx.data.records import GarbledRow, Row, json_objects
from rlx.data.text import open_bytes, open_text
from rlx.errors import RlxError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")

# Parquet, an Arrow file and an Arrow stream.
_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")

# Each row with its place, as an error message should give it.
Rows = Iterator[tuple[str, Row]]


def format_suffix(name: str) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?|lz4|zip)$", "", name.lower())).suffix


def is_data_file(name: str) -> bool:
    known = format_suffix(name) in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *ARROW_SUFFIXES)
    return known and Path(name).name != "state.json"


def read_rows(path: Path, cfg: DatasetConfig, key: str, needs_question: bool = True) -> Rows:
    """The file's rows that are not empty. Its content decides the format, and its name only breaks ties."""
    for place, row in _all_rows(path, cfg, key, needs_question):
        if not all(map(is_blank, row.values())):
            yield place, row


def _all_rows(path: Path, cfg: DatasetConfig, key: str, needs_question: bool) -> Rows:
    limit = RowLimit(cfg.max_row_mb, f"{key}.max_row_mb")
    columns = Columns(cfg, key, needs_question)
    with open_bytes(path) as file:
        is_arrow = file.read(8).startswith(_ARROW_MAGIC)
    if is_arrow:
        # Deferred, so that reading a text file does not wait for pyarrow.
        from rlx.data.arrow import arrow_rows

        yield from arrow_rows(path, limit)
        return
    with open_text(path, cfg.encoding, f"{key}.encoding") as text:
        start = "".join(text.read(256).split())
    suffix = format_suffix(path.name)
    is_json = start.startswith(("{", "[{")) or (suffix in JSON_SUFFIXES and not cfg.delimiter)
    with open_text(path, cfg.encoding, f"{key}.encoding") as text:
        if is_json:
            yield from _unwrapped(
                ((place, row) for _, place, row in json_objects(text, limit)), path, columns
            )
        else:
            yield from delimited_rows(text, cfg, columns, limit)


def _unwrapped(objects: Rows, path: Path, columns: Columns) -> Rows:
    first = list(islice(objects, 2))
    rows = _table_within(first[0][1], columns) if len(first) == 1 else None
    if rows is None:
        return chain(first, objects)
    if isinstance(document := first[0][1], GarbledRow):
        raise RlxError(f"{path}: {document.fault}")
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _table_within(document: Row, columns: Columns) -> list[Row] | None:
    """The rows of a file that is one object around a table. None if the object is itself a row."""
    tables = [
        value
        for value in document.values()
        if isinstance(value, list)
        and value
        and all(isinstance(item, dict) for item in value)
        and "question" in columns.parts_among(value[0])
    ]
    if "question" not in columns.parts_among(document):
        return tables[0] if len(tables) == 1 else None
    # What pandas writes by default: {"question": {"0": ..., "1": ...}, "answer": {"0": ..., "1": ...}}.
    index = next(iter(document.values()))
    if all(isinstance(cells, dict) and list(cells) == list(index) for cells in document.values()):
        by_column = all(label.isdecimal() for label in index)
        return [{name: cells[at] for name, cells in document.items()} for at in index] if by_column else None
    return None
