"""Tries a reward on real rows without a model: before a run is queued, and for `rlx check`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rlx.data.task import Task
from rlx.errors import RlxError
from rlx.rewards.attempt import Attempt, Member
from rlx.rewards.code.checkers import LAX_CHECKER
from rlx.rewards.config import RewardConfig, reward_for
from rlx.rewards.grader import Grader, usable_cpus
from rlx.rewards.samples import in_other_forms, reference_answer, wrong_answer
from rlx.rewards.total import detail_of, is_skipped
from rlx.trajectory import Grade

# A task's rendered prompt, and its token ids.
Shown = Callable[[Task], tuple[str, list[int]]]

_ANSWERS: dict[str, Callable[[Task], str | None]] = {
    "reference": reference_answer,
    "empty": lambda task: "",
    "wrong": wrong_answer,
}
_LABELS = {"reference": "The data's own solutions", "empty": "An empty answer", "wrong": "A wrong answer"}
# A login node is shared.
_WORKERS = 2


@dataclass(frozen=True)
class TrialSample:
    task: Task
    # reference, empty or wrong.
    kind: str
    completion: str
    grade: Grade

    @property
    def is_ungraded(self) -> bool:
        return self.grade.verdict in ("grader_error", "timeout") and not is_skipped(self.grade)


@dataclass(frozen=True)
class Audit:
    samples: list[TrialSample]
    # How each function is called, and what the sandbox protects.
    notes: list[str]
    # How each kind of answer scored.
    summary: list[str]
    # Each with its rows and its remedy.
    problems: list[str]


def try_reward(
    cfg: RewardConfig,
    sources: Mapping[str, str],
    tasks: Sequence[Task],
    *,
    agents: Sequence[str] = (),
    shown: Shown | None = None,
    key: str = "reward",
) -> list[str]:
    """Refuses a user's function or checker that cannot grade these tasks. Returns lines to show."""
    if all(term.is_built_in for term in cfg.terms()) and not cfg.checker:
        tasks = [task for task in tasks if task.tests and task.tests.checker]
    if not tasks:
        return []
    samples, notes = _grade(cfg, sources, _answers(tasks, ("reference", "wrong")), agents, shown)
    if not (failed := [sample for sample in samples if sample.is_ungraded]):
        return notes
    errors = {sample.task.id: detail_of(sample.grade).get("error", "") for sample in failed}
    if lax := [sample for sample in failed if LAX_CHECKER in errors[sample.task.id]]:
        error = errors[lax[0].task.id]
        raise RlxError(
            f"Wrong programs would earn reward ({_rows(lax)}): {error[error.index(LAX_CHECKER) :]}."
        )
    # A function may fail on answers that no model would give, but not on all that a row is given.
    graded = {id(sample.task) for sample in samples if not sample.is_ungraded}
    if len(tasks) - len(graded) >= min(2, len(tasks)) and cfg.max_error_share < 1:
        raise RlxError(
            f"{_failure(failed, samples)} Correct the reward or the data, and see how it grades with "
            f"`rlx check`. If it can only work inside a job, skip this trial with {key}.trial_rows=0."
        )
    return [*notes, f"Warning: {_failure(failed, samples)} Such samples teach the model nothing."]


def audit_reward(
    cfg: RewardConfig,
    sources: Mapping[str, str],
    tasks: Sequence[Task],
    *,
    agents: Sequence[str] = (),
    shown: Shown | None = None,
) -> Audit:
    """How the data's own solutions, an empty answer and a wrong one score."""
    answers = _answers(tasks, list(_ANSWERS))
    # We cannot know which form a user's reward wants, so the best of several counts.
    answers += [
        (task, kind, text)
        for task, kind, _ in answers
        if kind != "empty" and reward_for(cfg.terms()[0], task.kind) != "math"
        for text in in_other_forms(task, right=kind == "reference")
    ]
    tried, notes = _grade(replace(cfg, jitter=0.0), sources, answers, agents, shown)
    forms = defaultdict(list)
    for sample in tried:
        forms[id(sample.task), sample.kind].append(sample)
    samples = [max(each, key=_merit) for each in forms.values()]
    if made_up := list(filter(_is_made_up, samples)):
        example = made_up[0].completion[:60]
        notes.append(f"{len(made_up)} of the solutions were made from the row's answer, such as {example!r}.")
    summary = [_summary(kind, [sample for sample in samples if sample.kind == kind]) for kind in _ANSWERS]
    return Audit(samples, notes, summary, list(_problems(samples)))


def _merit(sample: TrialSample) -> tuple[bool, bool, float]:
    return not sample.is_ungraded, sample.grade.correct, sample.grade.reward


def _is_made_up(sample: TrialSample) -> bool:
    own = sample.task.solution
    return sample.kind == "reference" and (own is None or not sample.completion.endswith(own))


def _answers(tasks: Sequence[Task], kinds: Sequence[str]) -> list[tuple[Task, str, str]]:
    return [
        (task, kind, text) for task in tasks for kind in kinds if (text := _ANSWERS[kind](task)) is not None
    ]


def _grade(
    cfg: RewardConfig,
    sources: Mapping[str, str],
    answers: Sequence[tuple[Task, str, str]],
    agents: Sequence[str],
    shown: Shown | None,
) -> tuple[list[TrialSample], list[str]]:
    with Grader(cfg, sources, workers=min(cfg.workers or usable_cpus(), _WORKERS)) as grader:
        grades = grader.grade(_attempt(task, text, agents, shown) for task, _, text in answers)
    return [TrialSample(*answer, grade) for answer, grade in zip(answers, grades, strict=True)], grader.notes


def _attempt(task: Task, text: str, agents: Sequence[str], shown: Shown | None) -> Attempt:
    prompt, prompt_ids = shown(task) if shown else (task.question, _stand_in_ids(task.question))
    ids = _stand_in_ids(text)
    # A second copy of a script would read the same input again.
    texts = ["" if task.kind == "stdio" else text] * (len(agents) - 1) + [text]
    team = (Member(name, prompt, own, prompt_ids, ids) for name, own in zip(agents, texts, strict=False))
    return Attempt(task, prompt, text, prompt_ids, ids, False, tuple(team) if len(agents) > 1 else ())


def _stand_in_ids(text: str) -> list[int]:
    """About as many as a tokenizer would give, with a stop token."""
    return [*text.encode(errors="replace")[::4], 0]


def _summary(kind: str, samples: Sequence[TrialSample]) -> str:
    if not samples:
        return f"{_LABELS[kind]}: there are none."
    line = f"{_LABELS[kind]}: {sum(sample.grade.correct for sample in samples)} of {len(samples)} correct"
    rewards = [sample.grade.reward for sample in samples if sample.grade.verdict != "grader_error"]
    line += f", mean reward {fmean(rewards):.3g}" if rewards else ""
    return line + (f", {len(samples) - len(rewards)} not graded." if len(rewards) < len(samples) else ".")


def _problems(samples: Sequence[TrialSample]) -> Iterator[str]:
    if failed := [sample for sample in samples if sample.is_ungraded]:
        yield f"{_failure(failed, samples)} Correct the reward or the data."
    elif samples and all(is_skipped(sample.grade) for sample in samples):
        yield "The reward returned None for every answer, so nothing would be trained on."
    graded = [sample for sample in samples if sample.grade.verdict not in ("grader_error", "timeout")]
    references = {id(sample.task): sample for sample in graded if sample.kind == "reference"}
    if refused := [sample for sample in references.values() if not sample.grade.correct]:
        first = refused[0]
        errors = (test["error"] for test in detail_of(first.grade).get("tests", []) if "error" in test)
        yield (
            f"The reward refuses {len(refused)} of the data's {len(references)} own solutions "
            f"({_rows(refused)}). The first is graded {first.grade.verdict}, with reward "
            f"{first.grade.reward:.3g}{next((f' ({error})' for error in errors), '')}. Check the answer's "
            "column and the form that the reward expects, or lower reward.correct_at."
        )

    def is_paid(sample: TrialSample) -> bool:
        right = references.get(id(sample.task))
        # Where the reference earns nothing either, that is the problem to name.
        is_level = right and (right.grade.correct or right.grade.reward > 0)
        return sample.grade.correct or bool(right and is_level and sample.grade.reward >= right.grade.reward)

    for kind in ("empty", "wrong"):
        if paid := [sample for sample in graded if sample.kind == kind and is_paid(sample)]:
            yield (
                f"The reward pays for nothing: {_LABELS[kind].lower()} is correct, or earns as much as the "
                f"data's own solution ({_rows(paid)}). A model will learn that, so make the reward stricter."
            )


def _failure(failed: Sequence[TrialSample], samples: Sequence[TrialSample]) -> str:
    first = failed[0]
    error = detail_of(first.grade).get("error") or "its tests took too long"
    what = "timed out" if first.grade.verdict == "timeout" else "failed"
    return (
        f"The reward {what} on {len(failed)} of {len(samples)} trial answers ({_rows(failed)}). "
        f"The first was {first.completion[:60]!r}: {error}."
    )


def _rows(samples: Sequence[TrialSample]) -> str:
    ids = list(dict.fromkeys(str(sample.task.id) for sample in samples))
    more = f" and {len(ids) - 5} more" if len(ids) > 5 else ""
    return f"row{'s' * (len(ids) > 1)} {', '.join(ids[:5])}{more}"
