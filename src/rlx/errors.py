"""The error whose message is meant for the user."""

from collections.abc import Callable, Collection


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


def require_each(
    cfg: object, key: str, names: list[str], holds: Callable[[float], bool], expected: str
) -> None:
    """Of the numeric settings `names` in the section `key`. Those that are None pass."""
    for name in names:
        value = getattr(cfg, name)
        require(value is None or holds(value), f"{key}.{name}".lstrip("."), value, expected)


def require_at_least(least: int, cfg: object, key: str, *names: str) -> None:
    require_each(cfg, key, list(names), lambda value: value >= least, f"at least {least}")
