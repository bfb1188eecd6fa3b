"""The error whose message is meant for the user."""

from collections.abc import Collection


class RlxError(Exception):
    """A failure with a known cause. Its message names the cause and the remedy, and needs no traceback."""


class Stopped(RlxError):
    """A signal stopped a run, and its progress is kept."""


def require(holds: object, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key=value` unless `holds`."""
    if not holds:
        raise RlxError(f"{key}={value!r} is not possible: it must be {expected}.")


def require_choice(key: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, key, value, f"one of {', '.join(map(str, choices))}")
