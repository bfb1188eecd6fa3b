"""The one record of experience that samplers, graders and the trainer share."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

T = TypeVar("T")
Verdict = Literal["passed", "wrong", "no_answer", "error", "timeout", "grader_error"]
# `stop` is a stop token, and `stop_text` one of `decoding.stop`, which stays in the response.
StopReason = Literal["stop", "stop_text", "length"]
# Why an episode ended: its environment said so, it reached a limit, or its environment failed.
EpisodeEnding = Literal["done", "max_turns", "max_tokens", "error"]
# The name of a task's dataset, or None for the main one, and the task's position in its table.
TaskKey = tuple[str | None, int]


class _LazyList(Sequence[T]):
    __slots__ = ("_fetch", "_length")

    def __init__(self, fetch: Callable[[], list[T]], length: int | None) -> None:
        self._fetch, self._length = fetch, length

    def __len__(self) -> int:
        return len(self._fetch()) if self._length is None else self._length

    def __iter__(self) -> Iterator[T]:
        return iter(self._fetch())

    def __getitem__(self, index: Any) -> Any:
        return self._fetch()[index]

    def __eq__(self, other: object) -> bool:
        return self._fetch() == other

    def __copy__(self) -> list[T]:
        return list(self._fetch())


def lazy_list(fetch: Callable[[], list[T]], length: int | None = None) -> list[T]:
    """A read-only stand-in for a list, which is fetched whenever it is read, and never kept.

    With these, every rank can plan a whole epoch, and pays only for the responses that it runs.
    """
    return cast("list[T]", _LazyList(fetch, length))


@dataclass(kw_only=True)
class Completion:
    """What a policy generated for one prompt. `tokens` ends with the stop token, if one was drawn."""

    tokens: list[int]
    # After temperature, before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    # The decoding step that committed each token. Only order and ties matter.
    step_map: list[int] = field(default_factory=list)
    stop_reason: StopReason = "length"
    # The rest of a diffusion model's last block. It is no part of the response, but tokens before it may
    # have been drawn while seeing it, so the training pass replays it.
    tail_tokens: list[int] = field(default_factory=list)
    tail_step_map: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class Grade:
    reward: float
    correct: bool
    verdict: Verdict
    # What the grader extracted from the completion: the final answer, or the program.
    answer: str | None = None
    # JSON text: results per test, the parts of a weighted sum, or the grader's error. Numbers under its key
    # `components` are averaged into metrics.
    detail: str | None = None

    @property
    def components(self) -> dict[str, float]:
        """The named numbers that the reward returned beside its total."""
        return dict(json.loads(self.detail or "{}").get("components", {}))


@dataclass(kw_only=True)
class Trajectory:
    """One agent's part in one joint action. A lone agent's completion is a joint action by itself.

    A task's joint actions form a tree. Those that share a task, a turn and a parent are one node, or group.

    An episode is a branch that never forks, with a trajectory for each turn. All of them have the episode's
    number as `sample` and `joint`, its `ending`, and its verdict. Each has its own step's reward, and the
    observation as `feedback`. A turn's prompt begins with the prompt and the tokens of the turn before.
    """

    # The task's position in its table.
    task: int
    task_id: str
    # Which of the agent's completions at its node. Crossed joint actions repeat each one.
    sample: int
    prompt_ids: list[int]
    completion: Completion
    # The epoch of the weights that drew each token.
    versions: list[int] = field(default_factory=list)
    prompt: str = ""
    text: str = ""
    # The evaluation variant; None in training.
    variant: str | None = None
    # The evaluation set, where it is not the main one.
    dataset: str | None = None
    agent: int = 0
    # Counted from 0.
    turn: int = 0
    # Names the joint action among those of its task and turn. By default it is `sample`.
    joint: int = -1
    # The joint action of the turn before.
    parent: int | None = None
    # The joint action's, so the same for every agent.
    grade: Grade | None = None
    # What this agent is told before its next turn.
    feedback: str | None = None
    # None unless it is a turn of an episode.
    ending: EpisodeEnding | None = None
    # Under process rewards, +1 or -1 for each chunk of the completion. Empty if it was not judged.
    chunk_scores: list[float] = field(default_factory=list)
    # One number, or one for each token. None until the epoch is trained, and for a response left out of it.
    advantage: float | list[float] | None = None

    def __post_init__(self) -> None:
        if self.joint < 0:
            self.joint = self.sample

    @property
    def task_key(self) -> TaskKey:
        return self.dataset, self.task
