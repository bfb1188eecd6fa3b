"""Settings of the reward and of the sandbox that programs run in."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlx.data.task import Kind
from rlx.errors import RlxError, require, require_choice
from rlx.plugins import is_file, is_reference
from rlx.rewards.conventions import CONVENTIONS

BUILT_IN = ("auto", "code", "code_levels", "math", "exact", "puzzle", "reasoning_gym")
NAMES = (*BUILT_IN, "python")
RUN_TESTS = ("code", "code_levels")
# These never change a reward, so a run's identity leaves them out.
RESOURCE_KEYS = ("workers", "max_error_share", "trial_rows", "sandbox.readable", "sandbox.allow_unisolated")
_AUTO: dict[Kind, str] = {"math": "math", "function": "code", "stdio": "code", "text": "exact"}
_AUTO |= {"countdown": "puzzle", "sudoku": "puzzle", "reasoning_gym": "reasoning_gym"}
_FUNCTION = "FILE.py:NAME or package.module:NAME"


class Term(NamedTuple):
    """One part of the weighted sum."""

    weight: float
    # A built-in reward's name, FILE.py:NAME or package.module:NAME.
    reward: str

    @property
    def is_built_in(self) -> bool:
        return self.reward in BUILT_IN


def reward_for(term: Term, kind: Kind) -> str:
    return _AUTO[kind] if term.reward == "auto" else term.reward


@dataclass(kw_only=True)
class SandboxConfig:
    # Seconds for one test, unless the task states its own limit. Waiting for a CPU does not count.
    test_seconds: float = 10.0
    # Address space of a program.
    memory_mb: int = 2048
    # The most that a program may return, print for a stdin/stdout test, or keep in its scratch folder.
    output_mb: int = 64
    # A program is one process, with at most this many threads.
    threads: int = 64
    # Folders that programs may read besides Python and the system's libraries, such as a Spack tree.
    readable: list[str] = field(default_factory=list)
    # Run programs even where the kernel cannot keep them from the network, your files or other processes.
    allow_unisolated: bool = False

    def check(self, key: str) -> None:
        require(0 < self.test_seconds < math.inf, f"{key}.test_seconds", self.test_seconds, "above 0")
        require(self.memory_mb >= 64, f"{key}.memory_mb", self.memory_mb, "at least 64")
        require(self.output_mb >= 1, f"{key}.output_mb", self.output_mb, "at least 1")
        require(self.threads >= 1, f"{key}.threads", self.threads, "at least 1")


@dataclass(kw_only=True)
class ProcessConfig:
    # A judge scores each chunk of a response, and those scores are trained on in place of the outcome.
    enabled: bool = False
    # Tokens in a chunk.
    chunk_tokens: int = 200
    # Replies sampled from the judge for each chunk. They count only if all agree.
    verdicts: int = 3
    # What the judge is asked to check: `prefix`, the response up to the chunk's end, or the `chunk` alone.
    excerpt: str = "prefix"

    def check(self, key: str) -> None:
        require(self.chunk_tokens >= 1, f"{key}.chunk_tokens", self.chunk_tokens, "at least 1")
        require(self.verdicts >= 1, f"{key}.verdicts", self.verdicts, "at least 1")
        require_choice(f"{key}.excerpt", self.excerpt, ("prefix", "chunk"))


@dataclass(kw_only=True)
class RewardConfig:
    """reward = scale * (weight * main reward + the terms of `plus` - truncation penalty) + shift"""

    # The main reward, which alone decides `correct`. `auto` picks code, math or exact by the kind of task.
    name: str = "auto"
    # FILE.py:NAME or package.module:NAME, for name=python.
    function: str | None = None
    # Keyword arguments for that function: +reward.function_options.NAME=VALUE.
    function_options: dict[str, Any] = field(default_factory=dict)
    # How your functions are called: rlx, trl, verl, verl_batch or comlrl. `auto` goes by their parameters.
    convention: str = "auto"
    # Whether a function written for TRL gets chat messages or strings. None: by the data and the function.
    chat_messages: bool | None = None
    # Rows that your functions are tried on before anything is queued.
    trial_rows: int = 3
    # The main reward's weight in the sum.
    weight: float = 1.0
    # More terms, each WEIGHT*REWARD with a built-in name or FILE.py:NAME: [0.2*style.py:brief,0.5*exact].
    plus: list[str] = field(default_factory=list)
    # Code earns the fraction of tests passed, instead of 1 for all of them and 0 otherwise.
    partial_credit: bool = False
    # The absolute or relative error allowed in a decimal that a program prints, unless the task states one.
    float_tolerance: float = 1e-6
    # Compare what a program prints in any letter case. Yes and no always are.
    ignore_case: bool = False
    # FILE.py:NAME of NAME(input, expected, output), which judges what a program prints. Runs in the sandbox.
    checker: str | None = None
    # code_levels pays for teamwork only when every test passes. With false, as published, one test is enough.
    bonus_needs_all_tests: bool = True
    # A completion is correct when the main reward, before any weight, is at least this.
    correct_at: float = 1.0
    scale: float = 1.0
    shift: float = 0.0
    # Taken from a completion that ran into the token limit.
    truncation_penalty: float = 0.0
    # Such a completion forfeits every positive term. Whether it is correct does not change.
    zero_truncated: bool = False
    # Adds up to this much to a built-in main reward, by a hash of task and completion. For smoke tests.
    jitter: float = 0.0
    # Seconds for each term to grade one completion. Waiting for a worker or a CPU does not count.
    deadline: float = 15.0
    # Grading fails when more than this share of the completions end in a grader error.
    max_error_share: float = 0.1
    # Worker processes. None: one for each CPU that this process may use.
    workers: int | None = None
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    process: ProcessConfig = field(default_factory=ProcessConfig)

    def check(self, key: str) -> None:
        require_choice(f"{key}.name", self.name, NAMES)
        if self.name == "python":
            require(is_reference(self.function), f"{key}.function", self.function, _FUNCTION)
        elif self.function is not None:
            raise RlxError(
                f"{key}.function is set, but the {self.name} reward would not call it. Add {key}=python to "
                f"use it alone, or add it to the {self.name} reward with {key}.plus=[1*{self.function}]."
            )
        elif self.function_options:
            raise RlxError(f"{key}.function_options are for {key}.function, which is not set. Remove them.")
        require_choice(f"{key}.convention", self.convention, ("auto", *CONVENTIONS))
        require(0 <= self.trial_rows <= 1000, f"{key}.trial_rows", self.trial_rows, "from 0 to 1000")
        is_checker = self.checker is None or (is_reference(self.checker) and is_file(self.checker))
        require(is_checker, f"{key}.checker", self.checker, "FILE.py:NAME")
        for text in self.plus:
            expected = f"WEIGHT*REWARD, where REWARD is {_FUNCTION}, or one of {', '.join(BUILT_IN)}"
            require(_parse_term(text), f"{key}.plus", text, expected)
        for name in ("weight", "correct_at", "scale", "shift"):
            require(math.isfinite(getattr(self, name)), f"{key}.{name}", getattr(self, name), "finite")
        for name in ("truncation_penalty", "jitter", "float_tolerance"):
            require(0 <= getattr(self, name) < math.inf, f"{key}.{name}", getattr(self, name), "0 or more")
        require(self.scale != 0, f"{key}.scale", self.scale, "other than 0, which makes all rewards equal")
        require(
            self.weight != 0 or self.plus, f"{key}.weight", self.weight, f"other than 0 without {key}.plus"
        )
        if self.name == "code_levels":
            require(self.correct_at == 1, f"{key}.correct_at", self.correct_at, "1: all tests must pass")
        elif self.name != "python":
            expected = "above 0 and at most 1, the range of a built-in reward"
            require(0 < self.correct_at <= 1, f"{key}.correct_at", self.correct_at, expected)
        require(0 < self.deadline < math.inf, f"{key}.deadline", self.deadline, "above 0")
        require(0 <= self.max_error_share <= 1, f"{key}.max_error_share", self.max_error_share, "from 0 to 1")
        require(self.workers is None or self.workers >= 1, f"{key}.workers", self.workers, "at least 1")
        self.sandbox.check(f"{key}.sandbox")
        self.process.check(f"{key}.process")

    def terms(self) -> list[Term]:
        """The parts of the sum, the main reward first."""
        self.check("reward")
        return [Term(self.weight, self.function or self.name), *filter(None, map(_parse_term, self.plus))]


def _parse_term(text: str) -> Term | None:
    number, star, reward = (part.strip() for part in text.partition("*"))
    if not star:
        number, reward = "1", number
    try:
        weight = float(number)
    except ValueError:
        return None
    possible = math.isfinite(weight) and (reward in BUILT_IN or is_reference(reward))
    return Term(weight, reward) if possible else None
