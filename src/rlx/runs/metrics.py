"""The metric files of a run, which are the truth that MLflow shows."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from rlx.plan import Graph, Stage
from rlx.runs.directory import Run
from rlx.runs.publish import damage, read_json, read_manifest
from rlx.trajectory import Trajectory, Verdict

log = logging.getLogger(__name__)

METRICS = "_metrics.json"
# An evaluation shard holds sums, by variant, since no job gathers the shards.
TOTALS = "_totals.json"


@dataclass(frozen=True)
class Report:
    """What one stage measured."""

    stage: Stage
    time: float
    values: dict[str, float]


def total(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    sums: dict[str, float] = dict.fromkeys(("samples", "reward", "accuracy", "length", "truncated"), 0)
    sums |= {f"verdict/{verdict}": 0 for verdict in get_args(Verdict)}
    for item in trajectories:
        assert item.grade
        sums["samples"] += 1
        sums["reward"] += item.grade.reward
        sums["accuracy"] += item.grade.correct
        sums["length"] += len(item.completion.tokens)
        sums["truncated"] += item.completion.stop_reason == "length"
        sums[f"verdict/{item.grade.verdict}"] += 1
    return sums


def average(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    """Samples and verdicts stay counts; the rest become means."""
    counts = ("samples", "verdict/")
    return {
        prefix + key: value if key.startswith(counts) else value / sums["samples"]
        for key, value in sums.items()
    }


def report(run: Run, stage: Stage) -> Report | None:
    """None for a stage that measures nothing, or has not finished."""
    if stage.name not in ("prepare", "train", "eval_grade") or not all(map(run.published, stage.units)):
        return None
    folders = [run.output(unit) for unit in stage.units]
    if problem := next(filter(None, (damage(folder, suffix=".json") for folder in folders)), None):
        log.warning("The metrics of %s are left out: %s.", stage, problem)
        return None
    published = max(read_manifest(folder).published for folder in folders)
    if not stage.evaluates:
        return Report(stage, published, read_json(folders[0] / METRICS))
    sums: dict[str, Counter[str]] = {}
    for folder in folders:
        for variant, part in read_json(folder / TOTALS).items():
            sums.setdefault(variant, Counter()).update(part)
    means = [average(part, f"eval/{variant}/") for variant, part in sums.items()]
    return Report(stage, published, {key: value for part in means for key, value in part.items()})


def reports(run: Run, graph: Graph) -> list[Report]:
    """In order of epoch. Includes the evaluation that ended a run which was later extended."""
    stages = [graph.stages[0]]
    shards = next((stage.shards for stage in graph.named("eval_grade")), None)
    for epoch in run.epochs():
        stages += [Stage("train", epoch), Stage("eval_grade", epoch, shards)]
    return [found for stage in stages if (found := report(run, stage))]


def accuracies(found: Iterable[Report]) -> dict[str, dict[int, float]]:
    """Evaluation accuracy by variant and epoch."""
    table: dict[str, dict[int, float]] = {}
    for item in found:
        for key, value in item.values.items():
            if item.stage.evaluates and key.endswith("/accuracy"):
                table.setdefault(key.split("/")[1], {})[item.stage.epoch] = value
    return table


def scores(run: Run, graph: Graph) -> dict[int, float]:
    """The first variant's accuracy, by epoch."""
    return next(iter(accuracies(reports(run, graph)).values()), {})
