"""How large and how deep a row may be."""

from dataclasses import dataclass
from typing import Any

from rlx.data.config import MAX_ROW_MB
from rlx.errors import RlxError

MAX_DEPTH = 64


@dataclass(frozen=True)
class RowLimit:
    megabytes: int = MAX_ROW_MB
    # The setting that raises the limit, where there is one.
    setting: str | None = None

    @property
    def characters(self) -> int:
        return self.megabytes << 20

    def exceeded(self, place: str) -> RlxError:
        remedy = f"If it really is one row, raise {self.setting}." if self.setting else "Shorten it."
        return RlxError(f"{place}: the row is larger than the limit of {self.megabytes} MB. {remedy}")


def too_deep(place: str) -> RlxError:
    return RlxError(f"{place}: the row is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def check_depth(row: dict[str, Any], place: str) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise too_deep(place)
