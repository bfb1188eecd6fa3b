"""The metric files of a run, which are the truth that MLflow shows."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlx.config.schema import Config
from rlx.data.config import SplitChoice
from rlx.data.splits import table_name, usual_split
from rlx.plan import Graph, Stage
from rlx.runs.directory import Run
from rlx.runs.manifest import DamagedFile, damage, read_manifest, read_object
from rlx.runs.totals import average

log = logging.getLogger(__name__)

METRICS = "_metrics.json"
# An evaluation shard holds sums, since no job gathers the shards.
TOTALS = "_totals.json"
# In the prepare stage's output: for each table of tasks, the positions of those whose prompts are too long.
DROPPED = "dropped.json"
_ACCURACY = re.compile(r"eval/(?!.*/(?:turn_\d+|components)/)(.+)/accuracy")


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
    try:
        return _read_report(run, stage)
    except DamagedFile as error:
        log.warning("The metrics of %s are left out: %s", stage, error)
        return None


def _read_report(run: Run, stage: Stage) -> Report:
    folders = [run.output(unit) for unit in stage.units]
    if problem := next(filter(None, (damage(folder, suffix=".json") for folder in folders)), None):
        raise DamagedFile(f"{problem}.")
    published = max(read_manifest(folder).published for folder in folders)
    if not stage.scores:
        return Report(stage, published, read_object(folders[0] / METRICS))
    totals: dict[str, Counter[str]] = {}
    for folder in folders:
        for prefix, sums in read_object(folder / TOTALS).items():
            totals.setdefault(prefix, Counter()).update(sums)
    means = {prefix: average(sums) for prefix, sums in totals.items()}
    values = {f"eval/{prefix}{name}": value for prefix in means for name, value in means[prefix].items()}
    return Report(stage, published, values | _dropped(run, values))


def _dropped(run: Run, values: dict[str, float]) -> dict[str, float]:
    """For each score that passed over tasks with over-long prompts, how many."""
    prepared = run.path / "prepare"
    if not (prepared / DROPPED).exists():
        return {}
    if problem := damage(prepared, suffix=DROPPED) or damage(prepared, suffix=METRICS):
        log.warning("Scores may leave out tasks with over-long prompts, but %s.", problem)
        return {}
    places, sizes = read_object(prepared / DROPPED), read_object(prepared / METRICS)
    counts = {}
    for label in (match[1] for match in map(_ACCURACY.fullmatch, values) if match):
        dataset = label.rpartition("/")[0]
        table, scored = table_name(True, dataset), values[f"eval/{label}/tasks"]
        # `eval.tasks` takes the first that fit, so those further on would not have been asked anyway.
        limit = scored if scored < sizes[f"data/{table}_tasks"] else math.inf
        if count := sum(place - earlier < limit for earlier, place in enumerate(places[table])):
            counts[f"eval/{label}/dropped"] = float(count)
    return counts


def dropped_note(values: Mapping[str, float], label: str) -> str:
    """What a reader of the score of `label` must know, if anything."""
    if not (count := values.get(f"eval/{label}/dropped")):
        return ""
    total = count + values[f"eval/{label}/tasks"]
    return f"leaves out {count:.0f} of {total:.0f} tasks for over-long prompts"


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


def scores(run: Run, graph: Graph, choosing: Config | None = None) -> dict[int, float]:
    """The first variant's accuracy by epoch: on the main set, or on that which is for `choosing` an epoch."""
    table = accuracies(reports(run, graph))
    return table.get((choosing and validation_label(choosing)) or next(iter(table), ""), {})


def validation_label(cfg: Config) -> str | None:
    """The first variant on the set whose name or split says that it is for validation, if there is one."""
    sets = {"": cfg.eval.dataset or cfg.dataset} | cfg.datasets | cfg.eval.datasets
    named = [name for name in sets if usual_split(name) == "validation"]
    splits = {name: SplitChoice.parse(each.eval_split, "eval_split").name for name, each in sets.items()}
    named += [name for name, split in splits.items() if usual_split(split) == "validation"]
    return f"{named[0]}/{cfg.variants()[0]}".lstrip("/") if named and cfg.variants() else None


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
                    "dropped": int(item.values.get(f"{prefix}dropped", 0)),
                    "decoding": {name: asdict(own[variant]) for name, own in decodings.items()},
                    "metrics": {
                        k.removeprefix(prefix): v for k, v in item.values.items() if k.startswith(prefix)
                    },
                }
            )
    return records
