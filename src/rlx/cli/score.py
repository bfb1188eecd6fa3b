"""`rlx score`: grade a file of completions against a dataset."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlx.data.config import DatasetConfig
from rlx.data.loading import all_tasks
from rlx.data.records import read_json_lines
from rlx.data.task import Task
from rlx.errors import RlxError
from rlx.rewards.grader import Attempt, Grader, check_grader_errors, reward_for, usable_cpus
from rlx.rewards.pool import GradingWorker
from rlx.rewards.preflight import check_fields
from rlx.rewards.sources import read_sources
from rlx.trajectory import Grade

# Results are printed a batch at a time.
_BATCH = 2000


class _Line(NamedTuple):
    place: str
    id: str | int | float
    completion: str


def score(file: Path, overrides: Sequence[str]) -> None:
    lines = _read(file)
    # Workers start on the other cores while Hydra loads on this one.
    started = [GradingWorker() for _ in range(min(len(lines), usable_cpus()))]
    from rlx.config.compose import compose_for_scoring

    cfg = compose_for_scoring(overrides)
    dataset, reward = cfg.dataset, cfg.reward
    hidden = [file, *map(Path, filter(None, [dataset.path]))]
    grades: list[Grade] = []
    with Grader(reward, read_sources(reward), hidden=hidden, started=started) as grader:
        tasks = _find_tasks(lines, dataset)
        fields = {name for name in ("answer", "tests") if all(getattr(t, name) is not None for t in tasks)}
        check_fields(reward, {task.kind for task in tasks}, fields)
        attempts = [_attempt(task, line.completion) for task, line in zip(tasks, lines, strict=True)]
        for start in range(0, len(attempts), _BATCH):
            grades += grader.grade(attempts[start : start + _BATCH])
            for line, grade in zip(lines[start : start + _BATCH], grades[start:], strict=True):
                result = {"reward": grade.reward, "correct": grade.correct, "verdict": grade.verdict}
                print(json.dumps({"id": line.id, **result}))
            sys.stdout.flush()
    print(*grader.notes, *_summary(lines, grades), sep="\n", file=sys.stderr)
    is_maths = all(reward_for(reward.terms()[0], task.kind) == "math" for task in tasks)
    if is_maths and 2 * sum(grade.verdict == "no_answer" for grade in grades) > len(grades):
        print(
            "Most completions have no \\boxed{}. To compare the whole text, add reward=exact.",
            file=sys.stderr,
        )
    check_grader_errors(grades, reward)


def _read(file: Path) -> list[_Line]:
    lines = []
    for number, row in read_json_lines(file):
        place = f"{file}, line {number}"
        task_id, completion = _field(row, place, "id", "task_id"), _field(row, place, "completion")
        if isinstance(task_id, bool) or not isinstance(task_id, (str, int, float)):
            raise RlxError(f"{place}: the id must be text or a number, not {json.dumps(task_id)[:40]}.")
        if not isinstance(completion, str):
            raise RlxError(
                f"{place}: the completion must be text in quotes, not {json.dumps(completion)[:40]}."
            )
        lines.append(_Line(place, task_id, completion))
    if not lines:
        raise RlxError(f'{file} has no completions. Each line should be {{"id": ..., "completion": "..."}}.')
    return lines


def _field(row: dict[str, Any], place: str, *names: str) -> Any:
    tolerant = {key.strip().lower(): value for key, value in row.items()} | row
    for name in names:
        if tolerant.get(name) is not None:
            return tolerant[name]
    wanted = " or ".join(map(repr, names))
    found = ", ".join(repr(key) for key, value in row.items() if value is not None)
    raise RlxError(f"{place}: there is no value for {wanted}. Add one. The line has: {found or 'nothing'}.")


def _find_tasks(lines: list[_Line], dataset: DatasetConfig) -> list[Task]:
    wanted = {_key(line.id) for line in lines}
    found, examples = {}, list[str]()
    for task in all_tasks(dataset):
        if (key := _key(task.id)) in wanted:
            if key in found:
                raise RlxError(f"Two rows of the dataset have the id {key!r}. Give each its own.")
            found[key] = task
        if len(examples) < 3:
            examples.append(repr(task.id))
    for line in lines:
        if _key(line.id) not in found:
            raise RlxError(
                f"{line.place}: the dataset has no row with the id {line.id!r}. Its ids begin "
                f"{', '.join(examples)}. Check the id, and that dataset and dataset.path name the right set."
            )
    return [found[_key(line.id)] for line in lines]


def _key(task_id: str | int | float) -> str:
    """11, "11" and pandas' 11.0 are one id."""
    return str(int(task_id) if isinstance(task_id, float) and task_id.is_integer() else task_id).strip()


def _attempt(task: Task, completion: str) -> Attempt:
    """With no model there is no chat template and no tokenizer."""
    return Attempt(task, task.question, completion, prompt_ids=[], completion_ids=[], truncated=False)


def _summary(lines: list[_Line], grades: list[Grade]) -> list[str]:
    counts = Counter(grade.verdict for grade in grades)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    mean = sum(grade.reward for grade in grades) / len(grades)
    errors = [
        f"{line.place}: grader error: {json.loads(grade.detail or '{}').get('error')}"
        for line, grade in zip(lines, grades, strict=True)
        if grade.verdict == "grader_error"
    ]
    return [*errors[:5], f"Graded {len(grades)}: {verdicts}. Mean reward {mean:.4g}."]
