"""Decides whether what a program printed is right: by comparing words, or by the task's own checker."""

import ast
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from rlx.rewards.code.extraction import compile_source, parse

_DECIMAL = re.compile(rb"[-+]?(?:(?:0|[1-9]\d*)?\.\d+(?:[eE][-+]?\d+)?|\d[eE]-\d+)")
_NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_VERDICTS = dict.fromkeys(["true", "ok", "ac", "yes", "accepted", "correct"], True)
_VERDICTS |= dict.fromkeys(["false", "wa", "no", "wrong", "incorrect"], False)
# How strongly a checker's parameter is named as the expected output. The first match counts.
_PARAMETER_WORDS = {
    "expect|correct|ref|gold|jury|judge|truth|want|(^|_)(exp|gt|true)($|_)": 2,
    "actual|submi|user|got|pred|contestant|participant|team|print|candidate|generat|program": -1,
    "ans|target|label": 1,
}

# A checker runs between two of these. Its standard input holds the three texts.
_LOAD = "__texts__ = __import__('marshal').loads(__import__('sys').stdin.buffer.read())\n"
_AS_SCRIPT = """
__import__('sys').argv[1:] = ['input.txt', 'expected.txt', 'output.txt']
[__import__('pathlib').Path(name).write_bytes(text)
 for name, text in zip(__import__('sys').argv[1:], __texts__)]
"""
_CALL = "print('\\n', {name}(*[__texts__[place].decode(errors='replace') for place in {order}]))"


@dataclass(frozen=True)
class OutputRule:
    # Absolute or relative, for decimals.
    tolerance: float
    ignore_case: bool
    # The pieces of a program that judges outputs in place of the comparison.
    checker: tuple[CodeType, ...] = ()

    def matches(self, printed: bytes, expected: bytes) -> bool:
        wanted = expected.split()
        # Split no further than needed, since a program may print millions of words.
        words = printed.split(None, len(wanted))
        return words == wanted or (len(words) == len(wanted) and all(map(self._same_word, words, wanted)))

    def _same_word(self, word: bytes, wanted: bytes) -> bool:
        if word == wanted:
            return True
        if self.tolerance and _DECIMAL.fullmatch(wanted) and len(word) < 1000 and _NUMBER.fullmatch(word):
            value = float(wanted)
            # An error of just the tolerance must not fail by binary rounding.
            allowed = self.tolerance * max(1, abs(value)) * (1 + 1e-9)
            return math.isfinite(value) and abs(float(word) - value) <= allowed
        if self.ignore_case or wanted.lower() in (b"yes", b"no"):
            return word.decode(errors="replace").lower() == wanted.decode().lower()
        return False


@lru_cache(maxsize=64)
def compile_checker(source: str, name: str = "") -> tuple[CodeType, ...]:
    """The function `name`, or without one a script that takes three files, or else the function `check`."""
    own = compile_source(source, "<checker>")
    if not name and re.search(r"\bargv\b|\bargparse\b", source):
        return compile_source(_LOAD + _AS_SCRIPT), own
    name = name or "check"
    functions = {node.name: node for node in parse(source) if isinstance(node, ast.FunctionDef)}
    if name not in functions or len(parameters := [each.arg for each in functions[name].args.args]) < 3:
        raise ValueError(
            f"the checker must define {name}(input, expected, output), or read those three files in sys.argv"
        )
    # With the two swapped it would judge the expected output, and pass every program.
    is_swapped = _sounds_expected(parameters[2]) > _sounds_expected(parameters[1])
    call = _CALL.format(name=name, order=(0, 2, 1) if is_swapped else (0, 1, 2))
    return compile_source(_LOAD + "__name__ = 'checker'"), own, compile_source(call)


def _sounds_expected(parameter: str) -> int:
    """`output` is the program's beside `answer`, and the expected one beside `submission`."""
    return next((rank for words, rank in _PARAMETER_WORDS.items() if re.search(words, parameter.lower())), 0)


def read_verdict(printed: bytes) -> bool | None:
    """From a checker's last line. A score passes if it is full: 1, or 100."""
    last = printed.decode(errors="replace").strip().rpartition("\n")[2].strip().lower()
    return float(last) in (1, 100) if _NUMBER.fullmatch(last.encode()) else _VERDICTS.get(last)
