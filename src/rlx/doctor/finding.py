"""What one check found."""

from dataclasses import dataclass
from typing import Literal

# A warning is something that a run survives, or that could not be checked.
Level = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    level: Level
    subject: str
    text: str
    remedy: str = ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
