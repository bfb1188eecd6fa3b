"""Grades attempts: each term of the reward in a worker, then their sum."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from rlx.data.task import Kind
from rlx.errors import RlxError
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RUN_TESTS, RewardConfig, Term
from rlx.rewards.feedback import FeedbackConfig
from rlx.rewards.pool import Job, Pool, Worker
from rlx.rewards.remarks import messages
from rlx.rewards.worker import Setup
from rlx.seeds import derive_seed
from rlx.trajectory import Grade, Verdict

__all__ = ["Attempt", "Grader", "check_grader_errors", "reward_for"]

_AUTO: dict[Kind, str] = {"math": "math", "function": "code", "stdio": "code", "text": "exact"}


class Grader:
    """Workers start when first needed and stay warm until it is closed. Programs cannot see `hidden`.

    `feedback` is only for a run of several turns, since the tests that it shows earn no partial credit.
    """

    def __init__(
        self,
        cfg: RewardConfig,
        sources: Mapping[str, str],
        feedback: FeedbackConfig | None = None,
        *,
        workers: int | None = None,
        hidden: Sequence[Path] = (),
        started: Sequence[Worker] = (),
    ) -> None:
        self._cfg, self._terms = cfg, cfg.terms()
        self._feedback = feedback
        setup = Setup(cfg, dict(sources), [Path(path).absolute() for path in hidden])
        self._pool = Pool(setup, workers or cfg.workers or usable_cpus(), started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    @property
    def notes(self) -> list[str]:
        """Lines to show about the rewards loaded so far, such as the sandbox's protections."""
        return self._pool.notes

    def load(self, kinds: Iterable[Kind]) -> None:
        """Raise now whatever would keep the rewards for such tasks from starting."""
        for reward in sorted({reward_for(term, kind) for kind in kinds for term in self._terms}):
            self._pool.run([Job(reward, None)])

    def grade(self, attempts: Iterable[Attempt]) -> list[Grade]:
        work = [
            (attempt, [Job(reward_for(term, attempt.task.kind), attempt) for term in self._terms])
            for attempt in map(self._with_unpaid_tests, attempts)
        ]
        self._pool.run([job for _, jobs in work for job in jobs])
        return [self._combine(attempt, [job.grade for job in jobs if job.grade]) for attempt, jobs in work]

    def feedback(self, attempts: Sequence[Attempt], grades: Sequence[Grade]) -> list[list[str]]:
        """For each attempt, a message for each agent. Where tests decide, the revealed ones are run again by
        themselves and the grade is not read, so that nothing of the hidden ones can show."""
        cfg, modes, jobs = self._feedback or FeedbackConfig(), [], list[Job]()
        assert cfg.mode != "expert_edits", "an expert gives that feedback"
        for attempt, grade in zip(attempts, grades, strict=True):
            reward = reward_for(self._terms[0], attempt.task.kind)
            modes.append(mode := cfg.mode_for(attempt.task.kind, reward))
            if mode == "plain" or (mode == "passed" and reward not in RUN_TESTS):
                jobs.append(Job(reward, attempt, grade))
            else:
                revealed = replace(attempt, revealed=cfg.revealed_tests())
                jobs.append(Job(reward if reward in RUN_TESTS else "code", revealed))
        reruns = [job for job in jobs if job.grade is None]
        self._pool.run(reruns)
        check_grader_errors([job.grade for job in reruns if job.grade], self._cfg)
        return [
            messages(job.attempt, mode, job.grade, cfg)
            for job, mode in zip(jobs, modes, strict=True)
            if job.attempt and job.grade
        ]

    def _with_unpaid_tests(self, attempt: Attempt) -> Attempt:
        cfg, kind = self._feedback, attempt.task.kind
        if cfg is None or cfg.reward_revealed:
            return attempt
        shows_sources = cfg.mode_for(kind, reward_for(self._terms[0], kind)) == "level_feedback"
        return replace(attempt, unpaid=cfg.revealed_tests()) if shows_sources else attempt

    def _combine(self, attempt: Attempt, parts: list[Grade]) -> Grade:
        cfg, main = self._cfg, parts[0]
        weighted = [term.weight * part.reward for term, part in zip(self._terms, parts, strict=True)]
        # What is left to a completion that forfeits its reward. It must not escape its penalties so.
        total, penalties = sum(weighted), sum(min(each, 0.0) for each in weighted)
        correct = main.correct if cfg.name == "code_levels" else main.reward >= cfg.correct_at
        verdict: Verdict = "passed" if correct else "wrong" if main.verdict == "passed" else main.verdict
        detail = json.loads(main.detail or "{}")
        # With a term unknown the sum is unknown, and that term may have been a penalty.
        unfinished = [part for part in parts if part.verdict == "grader_error"] or [
            part for part in parts if part.verdict == "timeout" and part.reward == 0
        ]
        if unfinished:
            total, correct, verdict = penalties, False, unfinished[0].verdict
            detail = json.loads(unfinished[0].detail or "{}")
        if len(parts) > 1:
            for part in parts[1:]:
                if components := json.loads(part.detail or "{}").get("components"):
                    detail["components"] = components
            detail["terms"] = [
                {"name": term.reward.rpartition(":")[2], "weight": term.weight, "reward": part.reward}
                for term, part in zip(self._terms, parts, strict=True)
            ]
        if attempt.truncated and cfg.zero_truncated:
            total = penalties
        if cfg.jitter and self._terms[0].is_built_in:
            texts = [member.text for member in attempt.team] or [attempt.text]
            total += cfg.jitter * derive_seed("jitter", attempt.task.id, *texts) / 2**63
        if attempt.truncated:
            total -= cfg.truncation_penalty
        return Grade(
            reward=cfg.scale * total + cfg.shift,
            correct=correct,
            verdict=verdict,
            answer=main.answer,
            detail=json.dumps(detail) if detail else None,
        )


def reward_for(term: Term, kind: Kind) -> str:
    return _AUTO[kind] if term.reward == "auto" else term.reward


def usable_cpus() -> int:
    # Without task affinity or cgroups, Slurm leaves all of a node's CPUs in view.
    allowed, granted = len(os.sched_getaffinity(0)), os.environ.get("SLURM_CPUS_PER_TASK", "")
    return max(1, min(allowed, int(granted))) if granted.isdigit() else allowed


def check_grader_errors(grades: Sequence[Grade], cfg: RewardConfig) -> None:
    errors = [grade for grade in grades if grade.verdict == "grader_error"]
    # In a small batch, one error may be a large share without being widespread.
    is_lone = len(errors) == 1 < len(grades) and cfg.max_error_share > 0
    if len(errors) > cfg.max_error_share * len(grades) and not is_lone:
        first = json.loads(errors[0].detail or "{}").get("error")
        raise RlxError(
            f"The reward failed on {len(errors)} of {len(grades)} completions, more than "
            f"reward.max_error_share={cfg.max_error_share} allows. Correct the reward or the data. "
            f"The first error: {first}"
        )
