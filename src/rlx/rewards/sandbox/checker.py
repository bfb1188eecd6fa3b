"""Runs a task's tests in a process of their own, which alone holds the expected values and gives verdicts.

It is confined like a program, since tests are code from a dataset and handle what a program returns.
"""

import builtins
import marshal
import math
import resource
import sys
from collections.abc import Sequence
from importlib import import_module
from types import CodeType
from typing import Any

from rlx.rewards import wire
from rlx.rewards.sandbox.channel import Broken, Channel, Operations, Remote, describe
from rlx.rewards.sandbox.values import copy_data

# Names that tests use without importing them. They are the library's, whatever the program calls so.
LIBRARY_NAMES = {
    **dict.fromkeys(["Counter", "OrderedDict", "defaultdict", "deque"], "collections"),
    **dict.fromkeys(["inf", "isclose", "pi"], "math"),
    "Decimal": "decimal",
    "Fraction": "fractions",
    "deepcopy": "copy",
}
MODULE_NAMES = {name: name for name in (*sys.stdlib_module_names, "numpy")} | {"np": "numpy"}
# The name under which tests find `_on_copies`.
ON_COPIES = "__on_copies__"
# Likewise for `_same_json`.
SAME_JSON = "__matches__"

# What either side may do with the other's objects.
SAFE_OPERATIONS: Operations = {
    "call": lambda function, keywords, *arguments: function(*arguments, **dict(keywords)),
    **{function.__name__: function for function in (bool, float, int, iter, len, next, repr, str)},
}
# Tests under the usual guard must run, or every program would pass them.
_MODULE = "__main__"
_FRESH_MEGABYTES = 48


class _Names(dict[str, Any]):
    """The tests' built-ins. A name that nothing trusted defines is the program's."""

    def __init__(self, channel: Channel, subjects: Sequence[str]) -> None:
        super().__init__(vars(builtins), **{ON_COPIES: _on_copies, SAME_JSON: _same_json})
        self._channel, self._subjects = channel, subjects
        self.used_the_program = False
        for name in subjects:
            self.pop(name, None)

    def __missing__(self, name: str) -> object:
        if name not in self._subjects:
            if name in LIBRARY_NAMES:
                return getattr(import_module(LIBRARY_NAMES[name]), name)
            if name in MODULE_NAMES:
                return import_module(MODULE_NAMES[name])
        self.used_the_program = True
        return self._channel.ask("look_up", name)


def run(
    link: int,
    fd: int,
    given: Sequence[CodeType],
    subjects: Sequence[str],
    tests: Sequence[tuple[Sequence[CodeType], Sequence[CodeType]]],
    first: int,
    max_bytes: int,
) -> None:
    """Reports on loading the program, then on each test from `first`: (verdict, error, whether it is the last
    report, whether this process is as it was). The verdict is None when the program has gone, since only the
    worker can tell why."""
    operations: Operations = {
        **SAFE_OPERATIONS,
        "getattr": lambda value, name: getattr(_exposed(value, name), name),
        "setattr": lambda value, name, new: setattr(_exposed(value, name), name, new),
        "fields": lambda value: (),
    }
    channel = Channel(fd, operations, max_bytes, trusted=True)
    module = sys.modules[_MODULE] = type(sys)(_MODULE)
    namespace, modules = vars(module), len(sys.modules)
    names = namespace["__builtins__"] = _Names(channel, subjects)

    def report(verdict: str | None, error: str | None, is_last: bool) -> bool:
        if is_last and verdict == "passed" and first == 0 and not names.used_the_program:
            verdict, error = "grader_error", "the task's tests never use the program"
        is_last = is_last or channel.broken is not None
        unchanged = len(sys.modules) == modules and _peak_megabytes() < _FRESH_MEGABYTES
        wire.send(link, marshal.dumps((None if channel.closed else verdict, error, is_last, unchanged)))
        return is_last

    try:
        for piece in given:
            exec(piece, namespace)
    except Exception as error:
        report("grader_error", f"the task's starter code raised {describe(error)}", True)
        return
    for name in subjects:
        namespace.pop(name, None)

    verdict, message = _attempt([_LOAD], {"channel": channel}, channel)
    if not report(verdict, message, verdict != "passed"):
        for number, (preparation, body) in enumerate(tests):
            if number < first:
                # A fresh start after a crash. Later tests may need what these steps define.
                _attempt(preparation, namespace, channel)
            elif report(*_attempt([*preparation, *body], namespace, channel), number == len(tests) - 1):
                break
    # Nothing left over from these tests may talk to the next program.
    channel.broken = Broken("the tests are over")
    namespace.clear()


def _on_copies(function: object) -> object:
    if not isinstance(function, Remote):
        return function
    return lambda *arguments: function(*copy_data(arguments))


def _same_json(value: object, expected: object, tolerance: float) -> bool:
    """JSON has no tuples, and no keys but strings."""
    if isinstance(expected, list) and isinstance(value, (list, tuple)):
        pairs = zip(value, expected, strict=False)
        return len(value) == len(expected) and all(_same_json(*pair, tolerance) for pair in pairs)
    if isinstance(expected, dict) and isinstance(value, dict):
        named = {str(key) if isinstance(key, int) else key: item for key, item in value.items()}
        has_keys = len(value) == len(expected) and named.keys() == expected.keys()
        return has_keys and all(_same_json(named[key], item, tolerance) for key, item in expected.items())
    if isinstance(expected, float) and isinstance(value, (int, float)):
        return math.isclose(value, expected, rel_tol=tolerance, abs_tol=tolerance)
    return value == expected


def _peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


_LOAD = compile("channel.ask('load')", "<load>", "exec")


def _attempt(
    steps: Sequence[CodeType], namespace: dict[str, Any], channel: Channel
) -> tuple[str, str | None]:
    verdict, message = "passed", None
    try:
        for step in steps:
            exec(step, namespace)
    except Broken as error:
        verdict, message = "error", str(error)
    except Exception as error:
        if "from_other_side" in vars(error):
            verdict, message = "error", vars(error)["from_other_side"]
        else:
            # An answer of the wrong type raises all sorts of errors in a test, but not this one.
            verdict, message = "grader_error" if isinstance(error, ImportError) else "wrong", describe(error)
    return ("error", str(channel.broken)) if channel.broken else (verdict, message)


def _exposed(value: object, name: str) -> object:
    """A program may use the public attributes of the tests' own classes, such as a tree's nodes. Those of
    functions, generators and frames would lead it to the expected values."""
    if type(value).__module__ != _MODULE or name.startswith("_"):
        raise AttributeError(f"{type(value).__name__!r} object has no attribute {name!r}")
    return value
