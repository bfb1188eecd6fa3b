"""Which of a row's columns hold which part of a task."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any, NamedTuple

from rlx.data.cells import BadRow, brief, is_blank, plain_name, structure_if_any
from rlx.data.config import DatasetConfig
from rlx.data.layouts import ANY_FILLED, LAYOUTS, PUZZLE_NAMES, USUAL_NAMES
from rlx.data.records import Row
from rlx.data.template import is_template, named_columns

# A column, and the keys that lead on inside it.
Path = tuple[str, ...]
ABSENT: Any = object()


class _Candidates(NamedTuple):
    paths: list[Path]
    # Whether a later path makes up for a blank one.
    any_filled: bool
    # Whether the part is a list of all of them.
    joined: bool = False


class Columns:
    """The usual names and the layouts, overridden by the user's settings."""

    def __init__(self, cfg: DatasetConfig, key: str, needs_question: bool = True) -> None:
        self.key = key
        self.needs_question = needs_question or bool(cfg.columns.question)
        self.chosen = {part: name for part, name in asdict(cfg.columns).items() if name is not None}
        self._prompt = cfg.prompt
        self._usual = USUAL_NAMES | PUZZLE_NAMES.get(cfg.kind or "", {})
        self._taken = {plain_name(name) for name in self.chosen.values()}
        self._match = lru_cache(maxsize=64)(self._match_uncached)

    def reads(self, part: str) -> bool:
        return self.chosen.get(part) != ""

    def parts_among(self, header: Iterable[str]) -> set[str]:
        header = tuple(header)
        parts = set(self._match_uncached(header))
        # A preference pair may hold its own question, and the user's prompt makes one.
        asks = {"chosen", "rejected"} <= parts
        if self._prompt and is_template(self._prompt):
            asks |= any(paths_to(name, header) for name in named_columns(self._prompt))
        elif self._prompt or not self.needs_question:
            asks |= bool(parts)
        return parts | {"question"} if asks else parts

    def cells(self, row: Row) -> "Cells":
        cells = Cells()
        for part, (paths, any_filled, joined) in self._match(tuple(row)).items():
            present = [(path, value) for path in paths if (value := follow(row, path)) is not ABSENT]
            if not present:
                continue
            filled = [(path, value) for path, value in present if not is_blank(value)]
            if filled and joined:
                cells.values[part] = [value for _, value in present]
            elif filled and (any_filled or filled[0][0] == present[0][0]):
                _refuse_twins(filled)
                present, cells.values[part] = filled, filled[0][1]
            cells.paths[part] = [path for path, _ in (present if joined else present[:1])]
            cells.names[part] = " + ".join(map(".".join, cells.paths[part]))
        for part, name in self.chosen.items():
            if name and part not in cells.names:
                raise BadRow(
                    f"{self.key}.columns.{part}={name} is not one of its columns ({', '.join(row)})."
                )
        return cells

    def _match_uncached(self, header: tuple[str, ...]) -> dict[str, _Candidates]:
        def paths(names: Iterable[str]) -> list[Path]:
            free = (name for name in names if plain_name(name) not in self._taken)
            return [path for name in free for path in paths_to(name, header)]

        found = {part: _Candidates(paths(names), part in ANY_FILLED) for part, names in self._usual.items()}
        plain = set(map(plain_name, header))
        for layout in LAYOUTS:
            if plain.issuperset(layout.marks):
                for part, names in layout.names.items():
                    if own := paths(names):
                        found[part] = _Candidates(own, any_filled=True, joined=part in layout.joined)
        for part, name in self.chosen.items():
            exact: list[Path] = [(name,)] if name in header else paths_to(name, header)
            found[part] = _Candidates(exact if name else [], any_filled=False)
        return {part: candidates for part, candidates in found.items() if candidates.paths}


class Cells:
    """One row by part: `values` has the filled cells, and `names` the column of every part present."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self.paths: dict[str, list[Path]] = {}

    def text(self, part: str) -> str:
        value = self.values.get(part, "")
        if not isinstance(value, str):
            raise BadRow(f"its {self.names[part]!r} must be text, not {brief(value)}.")
        return value

    def columns(self, *parts: str) -> set[str]:
        """The row's columns that hold these parts."""
        return {path[0] for part in parts for path in self.paths.get(part, ())}

    def forget(self, *parts: str) -> None:
        """Their columns turn out to mean something else."""
        for part in parts:
            for known in (self.values, self.names, self.paths):
                known.pop(part, None)

    def move(self, part: str, other: str) -> None:
        self.values[other], self.names[other] = self.values[part], self.names[part]
        self.paths[other] = self.paths[part]
        self.forget(part)


def paths_to(name: str, header: Sequence[str]) -> list[Path]:
    outer, *inner = name.split(".")
    whole: list[Path] = [(column,) for column in header if plain_name(column) == plain_name(name)]
    return whole or [(column, *inner) for column in header if plain_name(column) == plain_name(outer)]


def follow(row: Row, path: Path) -> Any:
    """The value at `path`, or ABSENT."""
    value = row[path[0]]
    for name in path[1:]:
        value = structure_if_any(value)
        if isinstance(value, list) and name.isdecimal():
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(name, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def _refuse_twins(filled: list[tuple[Path, Any]]) -> None:
    (first, value), *others = filled
    for other, other_value in others:
        if (plain_name(other[0]), other[1:]) == (plain_name(first[0]), first[1:]) and other_value != value:
            raise BadRow(f"its columns {first[0]!r} and {other[0]!r} differ only in spelling. Rename one.")
