"""Grades attempts: each term of the reward in a worker, then their sum."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from rlx.errors import RlxError
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RUN_TESTS, RewardConfig, reward_for
from rlx.rewards.feedback import FeedbackConfig
from rlx.rewards.loaded import WorkerSetup
from rlx.rewards.pool import GradingWorker, Pool
from rlx.rewards.remarks import messages
from rlx.rewards.terms import TermGrader, TermRequest
from rlx.rewards.total import add_up, detail_of, is_skipped
from rlx.trajectory import Grade

__all__ = ["Attempt", "Grader", "check_grader_errors", "check_timeouts", "reward_for"]

# So many samples that all time out are no accident.
_MANY_TIMEOUTS = 8


class Grader:
    """Workers start when first needed and stay warm until it is closed. Programs cannot see `hidden`.

    `feedback` is only for a run of several turns, since the tests that it shows earn no partial credit.
    A task of a dataset in `by_dataset` is graded under that reward, and any other under `cfg`.
    With `stop_on_timeouts`, grading raises as soon as a reward proves unable to finish in time.
    """

    def __init__(
        self,
        cfg: RewardConfig,
        sources: Mapping[str, str],
        feedback: FeedbackConfig | None = None,
        *,
        by_dataset: Mapping[str, RewardConfig] | None = None,
        stop_on_timeouts: bool = False,
        workers: int | None = None,
        hidden: Sequence[Path] = (),
        started: Sequence[GradingWorker] = (),
    ) -> None:
        self._feedback = feedback
        paths, size = [Path(path).absolute() for path in hidden], workers or cfg.workers or usable_cpus()

        def term_grader(key: str, own: RewardConfig, started: Sequence[GradingWorker] = ()) -> TermGrader:
            pool = Pool(WorkerSetup(own, dict(sources), paths, key), own.workers or size, started)
            return TermGrader(pool, stop_on_timeouts=stop_on_timeouts)

        self._graders: dict[str | None, TermGrader] = {
            None: term_grader("reward", replace(cfg, workers=size), started),
            **{name: term_grader(f"rewards.{name}", own) for name, own in (by_dataset or {}).items()},
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for grader in self._graders.values():
            grader.pool.close()

    @property
    def notes(self) -> list[str]:
        """Lines to show about the rewards used so far: the sandbox, and how each function is called."""
        return list(dict.fromkeys(note for grader in self._graders.values() for note in grader.pool.notes))

    def load_functions(self) -> None:
        """Raise now whatever would keep the user's functions from starting."""
        for grader in self._graders.values():
            for term in grader.terms:
                if not term.is_built_in:
                    grader.pool.load(term.reward)

    def grade(self, attempts: Iterable[Attempt]) -> list[Grade]:
        work = [
            [TermRequest(reward_for(term, attempt.task.kind), attempt) for term in self._for(attempt).terms]
            for attempt in map(self._with_unpaid_tests, attempts)
        ]
        self._fill(request for requests in work for request in requests)
        return list(map(self._total, work))

    def feedback(self, attempts: Sequence[Attempt], grades: Sequence[Grade]) -> list[list[str]]:
        """For each attempt, a message for each agent. Where tests decide, the revealed ones are run again by
        themselves and the grade is not read, so that nothing of the hidden ones can show."""
        cfg, modes, requests = self._feedback or FeedbackConfig(), [], list[TermRequest]()
        assert cfg.mode != "expert_edits", "an expert gives that feedback"
        for attempt, grade in zip(attempts, grades, strict=True):
            reward = self._main_reward(attempt)
            modes.append(mode := cfg.mode_for(attempt.task.kind, reward))
            if mode == "plain" or (mode == "passed" and reward not in RUN_TESTS):
                requests.append(TermRequest(reward, attempt, grade))
            else:
                revealed = replace(attempt, revealed=cfg.revealed_tests())
                requests.append(TermRequest(reward if reward in RUN_TESTS else "code", revealed))
        reruns = [request for request in requests if request.grade is None]
        self._fill(reruns)
        check_grader_errors([request.grade for request in reruns if request.grade], self._graders[None].cfg)
        return [
            messages(request.attempt, mode, request.grade, cfg)
            for request, mode in zip(requests, modes, strict=True)
            if request.grade
        ]

    def _for(self, attempt: Attempt) -> TermGrader:
        return self._graders.get(attempt.task.dataset, self._graders[None])

    def _main_reward(self, attempt: Attempt) -> str:
        return reward_for(self._for(attempt).terms[0], attempt.task.kind)

    def _fill(self, requests: Iterable[TermRequest]) -> None:
        shares = defaultdict(list)
        for request in requests:
            shares[self._for(request.attempt)].append(request)
        for grader, share in shares.items():
            grader.fill(share)

    def _total(self, requests: Sequence[TermRequest]) -> Grade:
        attempt = requests[0].attempt
        grader = self._for(attempt)
        return add_up(grader.cfg, grader.terms, attempt, [each.grade for each in requests if each.grade])

    def _with_unpaid_tests(self, attempt: Attempt) -> Attempt:
        cfg = self._feedback
        if cfg is None or cfg.reward_revealed:
            return attempt
        shows_sources = cfg.mode_for(attempt.task.kind, self._main_reward(attempt)) == "level_feedback"
        return replace(attempt, unpaid=cfg.revealed_tests()) if shows_sources else attempt


def usable_cpus() -> int:
    # Without task affinity or cgroups, Slurm leaves all of a node's CPUs in view.
    allowed, granted = len(os.sched_getaffinity(0)), os.environ.get("SLURM_CPUS_PER_TASK", "")
    return max(1, min(allowed, int(granted))) if granted.isdigit() else allowed


def too_many_errors(errors: int, total: int, max_share: float) -> bool:
    # In a small batch, one error may be a large share without being widespread.
    is_lone = errors == 1 < total and max_share > 0
    return errors > max_share * total and not is_lone


def check_grader_errors(grades: Sequence[Grade], cfg: RewardConfig) -> None:
    errors = [grade for grade in grades if grade.verdict == "grader_error" and not is_skipped(grade)]
    if too_many_errors(len(errors), len(grades), cfg.max_error_share):
        raise RlxError(
            f"The reward failed on {len(errors)} of {len(grades)} completions, more than "
            f"reward.max_error_share={cfg.max_error_share} allows. Correct the reward or the data. "
            f"The first error: {detail_of(errors[0]).get('error')}"
        )


def check_timeouts(grades: Sequence[Grade], cfg: RewardConfig) -> None:
    """For a whole epoch's samples: if none was graded, whoever is at fault, nothing can be learnt."""
    late = [grade for grade in grades if grade.verdict == "timeout"]
    if len(grades) < _MANY_TIMEOUTS or any(g.verdict not in ("timeout", "grader_error") for g in grades):
        return
    if not late and all(map(is_skipped, grades)):
        raise RlxError(
            f"The reward returned None for all {len(grades)} samples of an epoch, so nothing can be learnt. "
            "See with `rlx check` whether it can read the data's answers."
        )
    if late and len({grade.reward for grade in late}) == 1:
        raise RlxError(
            f"The reward timed out on every sample of an epoch ({len(late)}), so nothing can be learnt. "
            f"Make it faster, or raise reward.deadline (now {cfg.deadline:g} s) or, for programs, "
            "reward.sandbox.test_seconds. `rlx samples` shows what was graded."
        )
