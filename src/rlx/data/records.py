"""JSON objects streamed from a file, be they lines, an array or pretty-printed one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlx.data.escapes import REMEDY, find_single_backslash
from rlx.data.limits import RowLimit, check_depth, too_deep
from rlx.data.text import Text, open_text
from rlx.errors import RlxError

Row = dict[str, Any]

_CHUNK = 1 << 16
# Between rows, commas are optional. Files joined by `cat` keep their byte-order marks.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
# An error this near the end of what was read may only be a token cut in two, such as `-Infin`.
_LONGEST_TOKEN = 16


class TypedFloat(float):
    """A number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    text: str


class GarbledRow(dict[str, Any]):
    """A row that is valid JSON, but not what its writer meant. Like other bad rows, it can be left out."""

    fault: str


def _parse_float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    typed = TypedFloat(number)
    typed.text = text
    return typed


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return row


_DECODER = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_unique_keys)


def read_json_lines(path: str | Path) -> Iterator[tuple[int, Row]]:
    """Each object of a file, with the number of the line that it starts on, counted from 1."""
    with open_text(Path(path)) as text:
        for line, place, row in json_objects(text, RowLimit()):
            # A model may write anything after a tab or a line break, so only the surest signs count here.
            if isinstance(row, GarbledRow) and re.match(r"(on line \d+, )?\\[bf]", row.fault):
                raise RlxError(f"{place}: {row.fault}")
            yield line, row


def json_objects(text: Text, limit: RowLimit) -> Iterator[tuple[int, str, Row]]:
    """Each object with its line, and its place as an error message should give it."""
    scanner = _Scanner(text, limit)
    in_array = False
    count = 0
    while character := scanner.next_character():
        line = scanner.line
        place = f"{text.path}, row {count + 1} (line {line})" if in_array else f"{text.path}, line {line}"
        if character == ("]" if in_array else "["):
            in_array = not in_array
            scanner.advance(1)
        elif character == "{":
            count += 1
            yield line, place, scanner.take_object(place)
        else:
            raise RlxError(
                f"{place}: expected a JSON object, in braces, but found {scanner.excerpt()!r}. "
                "Correct or remove it."
            )
    if in_array:
        raise RlxError(
            f"{text.path}, line {scanner.line}: the JSON array ends after row {count} with no closing "
            "bracket. The file looks cut short: copy it again."
        )


class _Scanner:
    """A window on the text that grows only as far as one row needs."""

    def __init__(self, text: Text, limit: RowLimit) -> None:
        self.line = 1
        self._text = text
        self._limit = limit
        self._window = ""
        self._start = 0

    def next_character(self) -> str:
        """Skip to the next token and give its first character, which is empty at the end of the file."""
        while True:
            gap = _GAP.match(self._window, self._start)
            assert gap is not None
            self.advance(gap.end() - self._start)
            if self._start < len(self._window) or not self._read_more(_CHUNK):
                return self._window[self._start : self._start + 1]

    def advance(self, count: int) -> None:
        self.line += self._window.count("\n", self._start, self._start + count)
        self._start += count

    def excerpt(self) -> str:
        return self._window[self._start : self._start + 40].partition("\n")[0]

    def take_object(self, place: str) -> Row:
        while True:
            try:
                row, end = _DECODER.raw_decode(self._window, self._start)
                break
            except json.JSONDecodeError as error:
                self._read_past(error, place)
            except ValueError as error:
                raise RlxError(f"{place}: {error}. Correct the row.") from error
            except RecursionError:
                raise too_deep(place) from None
        if end - self._start > self._limit.characters:
            raise self._limit.exceeded(place)
        check_depth(row, place)
        if garbled := find_single_backslash(self._window, self._start, end):
            at, fault = garbled
            below = self._window.count("\n", self._start, at)
            row = GarbledRow(row)
            row.fault = f"on line {self.line + below}, {fault}" if below else fault
        self.advance(end - self._start)
        return row

    def _read_past(self, error: json.JSONDecodeError, place: str) -> None:
        """Widen the window if its end may have caused `error`. Otherwise the row is at fault."""
        if error.msg.startswith("Unterminated string") or error.pos > len(self._window) - _LONGEST_TOKEN:
            held = len(self._window) - self._start
            if held > self._limit.characters:
                raise self._limit.exceeded(place)
            if self._read_more(max(_CHUNK, min(held, self._limit.characters - held))):
                return
        line = self.line + self._window.count("\n", self._start, error.pos)
        near = self._window[max(self._start, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        remedy = REMEDY if "escape" in cause else "Correct or remove it."
        raise RlxError(
            f"{place}: the row is not valid JSON ({cause}, on line {line} near {near!r}). {remedy}"
        ) from error

    def _read_more(self, size: int) -> bool:
        more = self._text.read(size)
        if more:
            self._window, self._start = self._window[self._start :] + more, 0
        return bool(more)
