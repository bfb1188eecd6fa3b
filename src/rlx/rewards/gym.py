"""Grades reasoning-gym's tasks with its scorers, in the sandbox: nine of them run the answer as Python."""

import json
import marshal
import math
from contextlib import suppress

from rlx.data.task import Task
from rlx.rewards.code.running import Killed, ProgramRun, Result
from rlx.rewards.config import RewardConfig
from rlx.rewards.reasoning import reply_of, tagged_answer
from rlx.rewards.sandbox.sandbox import Sandbox, SandboxLost
from rlx.trajectory import Grade, Verdict

# The sandbox imports it once, which takes seconds.
PRELOADED = ("reasoning_gym",)
_SCORE = """
import base64, contextlib, io, marshal, pickle, sys
import reasoning_gym
name, packed, answer = marshal.loads(sys.stdin.buffer.read())
settings, entry = pickle.loads(base64.b64decode(packed))
with contextlib.redirect_stdout(io.StringIO()):
    score = reasoning_gym.create_dataset(name, **settings).score_answer(answer, entry)
print(float(score))
"""
_PROGRAM = (compile(_SCORE, "scorer.py", "exec"),)


def grade_gym(task: Task, completion: str, cfg: RewardConfig, sandbox: Sandbox, prompt: str = "") -> Grade:
    """Only a full score is correct. The scorers pay a little for near misses, and some for nonsense."""
    if not (answer := _answer(reply_of(completion, prompt), needs_tags="<answer>" in task.question)):
        return Grade(reward=0.0, correct=False, verdict="no_answer")
    if task.row["task"] == "game_of_life_halting":
        # Its scorer pays in full for any text.
        score: float | Result = float(answer.lower() == str(task.answer).lower())
    else:
        score = _score(task, answer, cfg, sandbox)
    if isinstance(score, Result):
        # A scorer may well crash on nonsense. It is at fault if it fails on the stored answer too.
        if isinstance(control := _score(task, task.answer or "", cfg, sandbox), Result):
            raise RuntimeError(f"the scorer of {task.row['task']} failed: {control.error}")
        detail = json.dumps({"error": score.error})
        return Grade(reward=0.0, correct=False, verdict=score.verdict, answer=answer, detail=detail)
    correct = score >= 1 - 1e-9
    verdict: Verdict = "passed" if correct else "wrong"
    reward = 1.0 if correct else max(score, 0.0) * cfg.partial_credit
    detail = json.dumps({"components": {"score": score}})
    return Grade(reward=reward, correct=correct, verdict=verdict, answer=answer, detail=detail)


def _answer(reply: str, needs_tags: bool) -> str:
    """What the last tags hold. Where the prompt asks for none, the whole reply will do."""
    inside = tagged_answer(reply)
    return (reply if inside is None and not needs_tags else inside or "").strip()


def _score(task: Task, answer: str, cfg: RewardConfig, sandbox: Sandbox) -> float | Result:
    given = marshal.dumps((task.row["task"], task.row["entry"], answer))
    # Within the deadline there must be time for the stored answer too.
    seconds = min(cfg.sandbox.test_seconds, cfg.deadline / 2)
    try:
        printed, failure = ProgramRun(sandbox, seconds, math.inf, repeat=False).script(_PROGRAM, given)
    except (Killed, SandboxLost):
        sandbox.restart()
        raise RuntimeError("the scorer was killed from outside, perhaps for want of memory") from None
    with suppress(ValueError):
        if not failure and math.isfinite(score := float(printed)):
            return score
    return failure or Result("error", "the answer kept the scorer from giving a score")
