"""Tries a checker on outputs that are certainly wrong, before it is trusted with a program's."""

import marshal
import re
from collections.abc import Callable, Sequence
from types import CodeType

from rlx.data.task import CodeTests
from rlx.rewards.code.outputs import read_verdict

# Runs a script on an input. It gives what was printed, and something true if the script failed.
RunScript = Callable[[Sequence[CodeType], bytes], tuple[bytes, object]]

LAX_CHECKER = "the checker accepts an output that is certainly wrong"
_NONSENSE = b"not-the-answer 8675309 ?\n"
# Hashes of a checker and the tests on which this worker found it sound.
_sound: set[int] = set()


def refuse_lax_checker(checker: tuple[CodeType, ...], tests: CodeTests, run: RunScript) -> None:
    """With its last two arguments swapped, a checker judges the expected output and may pass anything."""
    # The first test may be a special case, with -1 or NO as its output.
    places = {0, max(range(len(tests.outputs)), key=lambda place: len(tests.outputs[place]))}
    for place in sorted(places):
        given, expected = tests.inputs[place].replace("\r\n", "\n"), tests.outputs[place]
        if (key := hash((checker, given, expected))) in _sound:
            continue
        if (wrong := _accepted_wrongly(checker, given.encode(), expected.encode(), run)) is not None:
            raise ValueError(
                f"{LAX_CHECKER}: {wrong[:40].decode(errors='replace')!r} for {expected[:40]!r}. It is given "
                "(input, expected, output), in that order. If it was written in testlib's order, "
                "(input, output, answer), swap its last two arguments"
            )
        _sound.add(key)


def _accepted_wrongly(
    checker: tuple[CodeType, ...], given: bytes, expected: bytes, run: RunScript
) -> bytes | None:
    def accepts(reference: bytes, output: bytes) -> bool:
        said, failure = run(checker, marshal.dumps((given, reference, output)))
        return not failure and bool(read_verdict(said))

    if expected.strip() and accepts(expected, _NONSENSE) and accepts(expected, b""):
        return _NONSENSE
    # One that compares scores crashes on nonsense. Swapped, it passes any score worse than the expected one.
    scores = (re.sub(rb"-?\d+", number, expected, count=1) for number in (b"8675309", b"-8675309"))
    for wrong in (_NONSENSE, *scores):
        # Where any large number is right, the checker accepts it in either place.
        if wrong != expected and accepts(expected, wrong) and not accepts(wrong, expected):
            return wrong
    return None
