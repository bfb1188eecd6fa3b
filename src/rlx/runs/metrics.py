"""The metric files of a run, which are the truth that MLflow shows."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlx.config.schema import Config
from rlx.plan import Graph, Stage
from rlx.runs.directory import Run
from rlx.runs.publish import damage, read_json, read_manifest
from rlx.runs.totals import average

log = logging.getLogger(__name__)

METRICS = "_metrics.json"
# An evaluation shard holds sums, since no job gathers the shards.
TOTALS = "_totals.json"
_ACCURACY = re.compile(r"eval/(?!.*/turn_\d+/)(.+)/accuracy")


@dataclass(frozen=True)
class Report:
    """What one stage measured."""

    stage: Stage
    time: float
    values: dict[str, float]


def report(run: Run, stage: Stage) -> Report | None:
    """None for a stage that measures nothing, or has not finished."""
    if not stage.measures or not all(map(run.published, stage.units)):
        return None
    folders = [run.output(unit) for unit in stage.units]
    if problem := next(filter(None, (damage(folder, suffix=".json") for folder in folders)), None):
        log.warning("The metrics of %s are left out: %s.", stage, problem)
        return None
    published = max(read_manifest(folder).published for folder in folders)
    if not stage.scores:
        return Report(stage, published, read_json(folders[0] / METRICS))
    totals: dict[str, Counter[str]] = {}
    for folder in folders:
        for prefix, sums in read_json(folder / TOTALS).items():
            totals.setdefault(prefix, Counter()).update(sums)
    means = {prefix: average(sums) for prefix, sums in totals.items()}
    values = {f"eval/{prefix}{name}": value for prefix in means for name, value in means[prefix].items()}
    return Report(stage, published, values)


def reports(run: Run, graph: Graph) -> list[Report]:
    """In order of epoch. Includes the evaluation that ended a run which was later extended."""
    stages = [graph.stages[0]]
    for epoch in run.epochs():
        stages += [Stage("reward_model", epoch), Stage("train", epoch)]
        stages += [replace(stage, epoch=epoch) for stage in graph.evaluations[:1]]
    return [found for stage in stages if (found := report(run, stage))]


def accuracies(found: Iterable[Report]) -> dict[str, dict[int, float]]:
    """Evaluation accuracy by epoch, for each VARIANT and then each DATASET/VARIANT."""
    table: dict[str, dict[int, float]] = {}
    for item in found:
        for key, value in item.values.items():
            if match := _ACCURACY.fullmatch(key):
                table.setdefault(match[1], {})[item.stage.epoch] = value
    return table


def scores(run: Run, graph: Graph) -> dict[int, float]:
    """The first variant's accuracy, by epoch."""
    return next(iter(accuracies(reports(run, graph)).values()), {})


def score_records(run: Run, cfg: Config, graph: Graph) -> list[dict[str, Any]]:
    """Every score, with the set and the decoding that it was measured on."""
    decodings = {agent.name: cfg.eval_decodings(agent) for agent in cfg.agents()}
    records = []
    for item in reports(run, graph):
        for label in accuracies([item]):
            dataset, _, variant = label.rpartition("/")
            prefix = f"eval/{label}/"
            records.append(
                {
                    "epoch": item.stage.epoch,
                    "dataset": dataset or (cfg.eval.dataset or cfg.dataset).name,
                    "variant": variant,
                    "decoding": {name: asdict(own[variant]) for name, own in decodings.items()},
                    "metrics": {
                        k.removeprefix(prefix): v for k, v in item.values.items() if k.startswith(prefix)
                    },
                }
            )
    return records
