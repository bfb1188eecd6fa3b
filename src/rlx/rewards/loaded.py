"""The rewards as a worker holds them. Each imports what it needs, so that workers start quickly."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING
from unicodedata import normalize

from rlx import plugins
from rlx.errors import RlxError
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RUN_TESTS, RewardConfig
from rlx.rewards.conventions import Parameters
from rlx.rewards.function import UserFunction
from rlx.trajectory import Grade, Verdict

if TYPE_CHECKING:
    from rlx.rewards.sandbox.sandbox import Sandbox


@dataclass(frozen=True)
class WorkerSetup:
    cfg: RewardConfig
    sources: dict[str, str]
    hidden: list[Path]
    # The name of `cfg` among the settings.
    key: str = "reward"


@dataclass(frozen=True)
class WorkerReply:
    grades: list[Grade] = field(default_factory=list)
    # Lines to show.
    notes: list[str] = field(default_factory=list)
    # Of a user's function that was loaded.
    parameters: Parameters | None = None


def failure(verdict: Verdict, error: str) -> Grade:
    return Grade(reward=0.0, correct=False, verdict=verdict, detail=json.dumps({"error": error}))


def gym_folder(folder: Path) -> Path:
    """Its scorers have a sandbox of their own, so that other programs do not pay for its imports."""
    return folder.with_name(f"{folder.name}-gym")


class LoadedRewards:
    """Programs use the new folder `folder`."""

    def __init__(self, setup: WorkerSetup, folder: Path) -> None:
        self._setup, self._folder = setup, folder
        self._built_in: dict[str, Callable[[Attempt], Grade]] = {"exact": _exact}
        self._functions: dict[str, UserFunction] = {}
        self._sandbox: Sandbox | None = None

    def load(self, name: str) -> WorkerReply:
        if name in RUN_TESTS:
            return self._load_code(name)
        if name == "reasoning_gym":
            return self._load_gym()
        if name == "math":
            self._load_math()
        elif name == "puzzle":
            from rlx.rewards.puzzles import grade_puzzle

            credit = self._setup.cfg.partial_credit
            self._built_in[name] = lambda attempt: grade_puzzle(
                attempt.task, attempt.completion, credit, attempt.prompt
            )
        elif name != "exact":
            return self._load_function(name)
        return WorkerReply()

    def grade(self, name: str, attempts: Sequence[Attempt]) -> WorkerReply:
        function = self._functions.get(name)
        try:
            grades = function(attempts) if function else list(map(self._built_in[name], attempts))
        # A user's function may well call sys.exit.
        except (Exception, SystemExit) as error:
            grades = [failure("grader_error", _explain(error)) for _ in attempts]
        if function is None:
            return WorkerReply(grades)
        setting = f"{self._setup.key}.convention"
        why = f"{setting} overrides this" if self._setup.cfg.convention == "auto" else f"set by {setting}"
        return WorkerReply(grades, [f"Reward: {Path(name).name} is called {function.description} ({why})."])

    def _load_math(self) -> None:
        from rlx.rewards.maths import grade_math

        # The parser is built on first use, which should not count against a deadline.
        grade_math(r"\boxed{\frac{1}{2}}", "0.5")
        self._built_in["math"] = lambda attempt: grade_math(
            attempt.completion,
            _expected(attempt),
            spellings=attempt.task.spellings,
            question=attempt.task.question,
            choices=attempt.task.choices,
            tolerance=attempt.task.tolerance,
            prompt=attempt.prompt,
        )

    def _load_code(self, name: str) -> WorkerReply:
        from rlx.rewards.code.grading import grade_code
        from rlx.rewards.sandbox.sandbox import Sandbox

        cfg = self._setup.cfg
        self._sandbox = self._sandbox or Sandbox(cfg.sandbox, self._folder, self._setup.hidden)
        self._built_in[name] = partial(
            grade_code, cfg=cfg, sandbox=self._sandbox, by_level=name != "code", checker=self._checker()
        )
        return WorkerReply(notes=self._sandbox.describe())

    def _load_gym(self) -> WorkerReply:
        from rlx.rewards.gym import PRELOADED, grade_gym
        from rlx.rewards.sandbox.sandbox import Sandbox

        cfg, folder = self._setup.cfg, gym_folder(self._folder)
        sandbox = Sandbox(cfg.sandbox, folder, self._setup.hidden, preloaded=PRELOADED)
        self._built_in["reasoning_gym"] = lambda each: grade_gym(
            each.task, each.completion, cfg, sandbox, each.prompt
        )
        return WorkerReply(notes=sandbox.describe())

    def _checker(self) -> tuple[CodeType, ...]:
        from rlx.rewards.code.outputs import compile_checker

        if (reference := self._setup.cfg.checker) is None:
            return ()
        file, name = plugins.locate(reference)
        try:
            return compile_checker(self._setup.sources[str(file)], name)
        except ValueError as error:
            raise RlxError(f"{self._setup.key}.checker={reference}: {error}.") from None

    def _load_function(self, name: str) -> WorkerReply:
        cfg, sources = self._setup.cfg, self._setup.sources
        is_main = name == cfg.function
        key = f"{self._setup.key}.{'function' if is_main else 'plus'}"
        # Runs from before imports were kept with a reward find them in its folder.
        plugin = plugins.load(key, name, sources=sources, live_imports=True)
        try:
            function = UserFunction(plugin.function, cfg, cfg.function_options if is_main else {})
        except (TypeError, ValueError) as error:
            raise plugin.error(f"cannot be called: {error}.") from None
        self._functions[name] = function
        return WorkerReply(parameters=function.parameters)


def _exact(attempt: Attempt) -> Grade:
    answer = attempt.completion.strip()
    spellings = [_expected(attempt), *attempt.task.spellings]
    correct = normalize("NFC", answer) in (normalize("NFC", each.strip()) for each in spellings)
    verdict: Verdict = "passed" if correct else "wrong" if answer else "no_answer"
    return Grade(reward=float(correct), correct=correct, verdict=verdict, answer=answer)


def _expected(attempt: Attempt) -> str:
    if attempt.task.answer is None:
        raise ValueError("the task has no answer")
    return attempt.task.answer


def _explain(error: BaseException) -> str:
    # Without the folder, so that a grade is the same wherever the run lies.
    place = plugins.place(error)
    return f"{type(error).__name__}: {str(error)[:1000]}{f' ({Path(place).name})' if place else ''}"
