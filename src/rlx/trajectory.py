"""The one record of experience that samplers, graders and the trainer share."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["passed", "wrong", "no_answer", "error", "timeout", "grader_error"]


@dataclass(kw_only=True)
class Completion:
    """What a policy generated for one prompt. `tokens` ends with the stop token, if one was drawn."""

    tokens: list[int]
    # After temperature, before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    # The decoding step that committed each token. Only order and ties matter.
    step_map: list[int] = field(default_factory=list)
    stop_reason: Literal["stop", "length"] = "length"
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
    # JSON text: results per test, the parts of a weighted sum, or the grader's error.
    detail: str | None = None


@dataclass(kw_only=True)
class Trajectory:
    # The task's position in its table. Trajectories that share it form a group.
    task: int
    task_id: str
    sample: int
    prompt_ids: list[int]
    completion: Completion
    # The epoch of the weights that drew each token.
    versions: list[int] = field(default_factory=list)
    prompt: str = ""
    text: str = ""
    # The evaluation variant; None in training.
    variant: str | None = None
    agent: int = 0
    turn: int = 0
    parent: int | None = None
    grade: Grade | None = None
