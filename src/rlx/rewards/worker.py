"""The process in which rewards are computed, one at a time, so that an overdue one can be killed."""

import json
import os
import pickle
import select
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unicodedata import normalize

from rlx.errors import RlxError
from rlx.rewards import wire
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RewardConfig
from rlx.rewards.sources import is_users, load_function
from rlx.trajectory import Grade, Verdict

Reward = Callable[[Attempt], Grade]


@dataclass(frozen=True)
class Setup:
    cfg: RewardConfig
    sources: dict[str, str]
    hidden: list[Path]


def failure(verdict: Verdict, error: str) -> Grade:
    return Grade(reward=0.0, correct=False, verdict=verdict, detail=json.dumps({"error": error}))


def main(fd: int, folder: Path) -> None:
    """After the Setup, a request is (reward, None) to load it, or (reward, attempt) to grade."""
    if not select.select([fd], [], [], 0)[0]:
        # Started ahead of its settings, it spends the wait on the likeliest import.
        import rlx.rewards.code.grading  # noqa: F401
    setup = pickle.loads(wire.receive(fd))
    rewards: dict[str, Reward] = {}
    while True:
        name, attempt = pickle.loads(wire.receive(fd))
        reply: Grade | list[str] | RlxError
        if attempt is not None:
            reply = _grade(rewards[name], attempt)
        else:
            try:
                rewards[name], reply = _LOADERS.get(name, _load_function)(name, setup, folder)
            except RlxError as error:
                reply = error
        wire.send(fd, pickle.dumps(reply))


def _grade(reward: Reward, attempt: Attempt) -> Grade:
    try:
        return reward(attempt)
    # A user's function may well call sys.exit.
    except (Exception, SystemExit) as error:
        return failure("grader_error", _explain(error))


def _explain(error: BaseException) -> str:
    import traceback

    frames = traceback.walk_tb(error.__traceback__)
    users = [(frame, line) for frame, line in frames if is_users(frame)]
    place = "".join(f" ({Path(frame.f_code.co_filename).name}, line {line})" for frame, line in users[-1:])
    return f"{type(error).__name__}: {str(error)[:1000]}{place}"


# A loader returns the reward and lines to show. Each imports what it needs, so that workers start quickly.


def _load_exact(name: str, setup: Setup, folder: Path) -> tuple[Reward, list[str]]:
    def exact(attempt: Attempt) -> Grade:
        answer = attempt.completion.strip()
        correct = normalize("NFC", answer) == normalize("NFC", _expected(attempt).strip())
        verdict: Verdict = "passed" if correct else "wrong" if answer else "no_answer"
        return Grade(reward=float(correct), correct=correct, verdict=verdict, answer=answer)

    return exact, []


def _load_math(name: str, setup: Setup, folder: Path) -> tuple[Reward, list[str]]:
    from rlx.rewards.maths import grade_math

    # The parser is built on first use, which should not count against a deadline.
    grade_math(r"\boxed{\frac{1}{2}}", "0.5")
    return lambda attempt: grade_math(attempt.completion, _expected(attempt)), []


def _load_code(name: str, setup: Setup, folder: Path) -> tuple[Reward, list[str]]:
    from rlx.rewards.code.grading import grade_code
    from rlx.rewards.sandbox.sandbox import Sandbox

    sandbox = Sandbox(setup.cfg.sandbox, folder, setup.hidden)
    return partial(grade_code, cfg=setup.cfg, sandbox=sandbox, by_level=name != "code"), sandbox.describe()


def _load_function(name: str, setup: Setup, folder: Path) -> tuple[Reward, list[str]]:
    from rlx.rewards.function import UserFunction

    try:
        function = UserFunction(load_function(name, setup.sources))
    except (Exception, SystemExit) as error:
        raise RlxError(f"The reward function {name} cannot be loaded: {_explain(error)}.") from None
    return lambda attempt: Grade(reward=function(attempt), correct=False, verdict="wrong"), []


_LOADERS = {"exact": _load_exact, "math": _load_math, "code": _load_code, "code_levels": _load_code}


def _expected(attempt: Attempt) -> str:
    if attempt.task.answer is None:
        raise ValueError("the task has no answer")
    return attempt.task.answer


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), Path(sys.argv[2]))
    except (EOFError, ConnectionError):
        # The grader has gone. Threads that a user's function left running must not keep us here.
        os._exit(0)
