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
    # JSON text: results per test, the parts of a weighted sum, or the grader's error. Numbers under its key
    # `components` are averaged into metrics.
    detail: str | None = None


@dataclass(kw_only=True)
class Trajectory:
    """One agent's part in one joint action. A lone agent's completion is a joint action by itself.

    A task's joint actions form a tree. Those that share a task, a turn and a parent are one node, or group.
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
    # Under process rewards, +1 or -1 for each chunk of the completion. Empty if it was not judged.
    chunk_scores: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.joint < 0:
            self.joint = self.sample
