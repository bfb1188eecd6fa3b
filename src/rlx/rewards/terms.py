"""Has a pool grade the terms of one reward: in batches where a function wants that, and not in vain."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from rlx.errors import RlxError
from rlx.rewards.arguments import row_of
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import BUILT_IN, RUN_TESTS
from rlx.rewards.conventions import BATCHED, choose
from rlx.rewards.pool import GradingJob, Pool
from rlx.rewards.samples import wrong_answer
from rlx.rewards.total import detail_of, is_skipped
from rlx.trajectory import Grade

# After so many time-outs in a row, the reward is tried on a harmless answer to up to so many tasks.
_SUSPICIOUS_TIMEOUTS, _CONTROL_TASKS = 8, 3


@dataclass
class TermRequest:
    # A built-in reward's name, or a user's function.
    reward: str
    attempt: Attempt
    grade: Grade | None = None


class TermGrader:
    def __init__(self, pool: Pool, *, stop_on_timeouts: bool) -> None:
        self.pool, self.cfg, self.terms = pool, pool.setup.cfg, pool.setup.cfg.terms()
        self._stops_on_timeouts = stop_on_timeouts

    def fill(self, requests: Sequence[TermRequest]) -> None:
        """Give each its grade."""
        batches: dict[Hashable, list[TermRequest]] = defaultdict(list)
        for number, request in enumerate(requests):
            attempt = request.attempt
            prompt = (request.reward, attempt.task.dataset, attempt.task.id, attempt.prompt)
            batches[prompt if self._is_batched(request) else number].append(request)
        self._run(list(batches.values()))
        # One completion must not cost its group the reward. Those that fail alone are left out of the batch.
        failed = [batch for batch in batches.values() if len(batch) > 1 and _has_failed(batch[0])]
        self._run([[request] for batch in failed for request in batch])
        others = ([request for request in batch if not _has_failed(request)] for batch in failed)
        self._run([batch for batch in others if len(batch) > 1])

    def _is_batched(self, request: TermRequest) -> bool:
        if request.reward in BUILT_IN:
            return False
        return (
            choose(self.pool.parameters(request.reward), self.cfg.convention, row_of(request.attempt))
            in BATCHED
        )

    def _run(self, batches: Sequence[Sequence[TermRequest]]) -> None:
        jobs = [GradingJob(batch[0].reward, [request.attempt for request in batch]) for batch in batches]
        # The jobs of each reward that have timed out since it last finished one.
        late: dict[str, list[GradingJob]] = defaultdict(list)
        finished: set[str] = set()

        def is_suspicious(reward: str) -> bool:
            return sum(len(job.attempts) for job in late[reward]) >= _SUSPICIOUS_TIMEOUTS

        def should_pause(job: GradingJob) -> bool:
            if job.grades[0].verdict == "timeout":
                late[job.reward].append(job)
            else:
                late[job.reward].clear()
                finished.add(job.reward)
            return self._stops_on_timeouts and is_suspicious(job.reward)

        while waiting := [job for job in jobs if not job.grades]:
            self.pool.run(waiting, should_pause)
            for reward in late if self._stops_on_timeouts else ():
                if is_suspicious(reward) or (late[reward] and reward not in finished):
                    self._require_speed(reward, late[reward])
                    late[reward].clear()
        for batch, job in zip(batches, jobs, strict=True):
            for request, grade in zip(batch, job.grades, strict=True):
                request.grade = grade

    def _require_speed(self, reward: str, late: Sequence[GradingJob]) -> None:
        """A model may well write endless loops. The reward is at fault only if a harmless answer is late."""
        by_task = {job.attempts[0].task.id: job.attempts[0] for job in late}
        controls = [
            GradingJob(reward, [_harmless(attempt)]) for attempt in list(by_task.values())[:_CONTROL_TASKS]
        ]
        self.pool.run(controls)
        if any(job.grades[0].verdict != "timeout" for job in controls):
            return
        key, count = self.pool.setup.key, sum(len(job.attempts) for job in late)
        remedy = f"Correct it, or raise {key}.deadline (now {self.cfg.deadline:g} s)"
        if reward in RUN_TESTS:
            remedy = f"Correct the tests, or raise {key}.deadline and {key}.sandbox.test_seconds"
        detail = detail_of(controls[0].grades[0])
        tests = (test.get("error") for test in detail.get("tests", []) if test["verdict"] == "timeout")
        raise RlxError(
            f"The reward {reward} timed out on {count} completions in a row, and also on a short, harmless "
            f"answer ({next(tests, detail.get('error'))}), so nothing can be learnt. {remedy}."
        )


def _harmless(attempt: Attempt) -> Attempt:
    text = wrong_answer(attempt.task)
    return replace(attempt, text=text, team=tuple(replace(member, text=text) for member in attempt.team))


def _has_failed(request: TermRequest) -> bool:
    grade = request.grade
    return grade is not None and grade.verdict in ("timeout", "grader_error") and not is_skipped(grade)
