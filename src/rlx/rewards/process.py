"""Process rewards: what a judge is asked about each chunk of a response, and what its replies are worth."""

import re
from collections.abc import Callable, Sequence

from rlx.data.task import Task
from rlx.rewards.config import RewardConfig
from rlx.trajectory import Trajectory

_VERDICT = re.compile(r"\\boxed\s*\{\s*(-?1)\s*\}")
_CHOICES = r"\boxed{1} if every step in the excerpt is sound, or \boxed{-1} if any is not"
_REQUEST = (
    "Check the reasoning in the excerpt alone. It was cut by length, so do not count a broken sentence or "
    f"formula at its edges as a mistake. Think it through, then end with {_CHOICES}."
)
# The request as far as each of its boxes, since an echo of it may be cut off.
_ECHOES = (_CHOICES.removesuffix(" if any is not"), r"Think it through, then end with \boxed{1}")


def outcome(trajectory: Trajectory, cfg: RewardConfig) -> bool:
    """Whether a graded response counts as right, for the judge and where its verdicts disagree."""
    assert trajectory.grade is not None, "judging follows grading"
    forfeited = cfg.zero_truncated and trajectory.completion.stop_reason == "length"
    return trajectory.grade.correct and not forfeited


def questions(
    task: Task, trajectory: Trajectory, decode: Callable[[list[int]], str], cfg: RewardConfig
) -> list[str]:
    """One for each `chunk_tokens` of the completion. They differ only at the end, which suits a cache."""
    tokens, size = trajectory.completion.tokens, cfg.process.chunk_tokens
    background = [
        "You are checking part of a solution.",
        f"Problem:\n{task.question}",
        *([] if task.answer is None else [f"Correct answer:\n{task.answer}"]),
        f"Whole solution:\n{task.prefix}{decode(tokens)}",
        f"The solution as a whole was marked {'right' if outcome(trajectory, cfg) else 'wrong'}.",
    ]
    excerpts = (
        decode(tokens[start : start + size])
        if cfg.process.excerpt == "chunk"
        else task.prefix + decode(tokens[: start + size])
        for start in range(0, len(tokens), size)
    )
    return ["\n\n".join([*background, f"Excerpt:\n{excerpt}", _REQUEST]) for excerpt in excerpts]


def chunk_score(replies: Sequence[str], correct: bool) -> tuple[float, int]:
    """The score, +1 or -1, and how many of the replies were unreadable.

    The judge decides only if every reply is readable and all agree. Otherwise the outcome does.
    """
    verdicts = [_verdict(reply) for reply in replies]
    is_unanimous = set(verdicts) in ({1}, {-1})
    return float(verdicts[0] if is_unanimous else 1 if correct else -1), verdicts.count(0)


def _verdict(reply: str) -> int:
    # Neither a thought that was cut off nor an echo of the request is a verdict.
    if reply.rfind("<think>") > reply.rfind("</think>"):
        return 0
    for echo in _ECHOES:
        reply = reply.replace(echo, "")
    last_box = _VERDICT.match(reply, max(reply.rfind("\\boxed"), 0))
    return int(last_box[1]) if last_box else 0
