"""An evaluation's accuracy on each of its tasks, for pairing runs by task."""

import json
from collections import defaultdict
from statistics import fmean

from rlx.data.splits import table_name
from rlx.data.table import TaskTable
from rlx.data.task import Task
from rlx.plan import Stage
from rlx.runs.directory import Run
from rlx.runs.shards import read_columns

_COLUMNS = ["task", "dataset", "variant", "agent", "turn", "ending", "correct"]


def task_accuracies(run: Run, stage: Stage, label: str) -> dict[str, float]:
    """Of VARIANT or DATASET/VARIANT, in the stage that ends an evaluation."""
    dataset, _, variant = label.rpartition("/")
    by_place = defaultdict(list)
    for row in (row for unit in stage.units for row in read_columns(run.output(unit), _COLUMNS)):
        # Every turn of an episode, and every agent of a team, has the same verdict.
        is_first = not row["agent"] and not (row.get("ending") and row["turn"])
        if is_first and (row["dataset"] or "", row["variant"]) == (dataset, variant):
            by_place[row["task"]].append(row["correct"])
    tasks = TaskTable(run.tasks(table_name(True, dataset))).take(list(by_place))
    found: dict[str, list[bool]] = defaultdict(list)
    for task, verdicts in zip(tasks, by_place.values(), strict=True):
        found[_name(task)] += verdicts
    return {name: fmean(verdicts) for name, verdicts in found.items()}


def _name(task: Task) -> str:
    """An id may be only a position, which unlike sets share. A prompt may differ for one task."""
    return json.dumps([str(task.id), task.row or task.question], sort_keys=True, default=str)
