"""What `rlx report` knows about each run, and its JSON and CSV forms."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, TextIO

from rlx.config.convert import build, read_yaml
from rlx.config.schema import Config
from rlx.plan import Graph, Stage, plan
from rlx.reporting.settings import Settings, differing, flat_settings, short_key, shown, telling
from rlx.reporting.text import spreadsheet_cell
from rlx.runs.directory import Run
from rlx.runs.metrics import Report, accuracies, reports
from rlx.runs.timing import Span, gpu_seconds, spans

MOMENTS = ("first", "best", "last")


@dataclass(frozen=True)
class Score:
    epoch: int
    accuracy: float
    # Over tasks. None with a single task.
    stderr: float | None

    def __str__(self) -> str:
        return f"{100 * self.accuracy:.1f}" + ("" if self.stderr is None else f" ± {100 * self.stderr:.1f}")


@dataclass(frozen=True)
class Summary:
    run: Run
    state: str

    @cached_property
    def cfg(self) -> Config:
        return build(read_yaml(self.run.path / "config.yaml"))

    @cached_property
    def graph(self) -> Graph:
        return plan(self.cfg)

    @cached_property
    def settings(self) -> Settings:
        """Two runs can name one file, and have read different contents."""
        contents = {f"{key}.contents": digest[:8] for key, digest in self.run.pins.digests.items()}
        return flat_settings(self.cfg) | contents

    @cached_property
    def reports(self) -> list[Report]:
        return reports(self.run, self.graph)

    def curve(self, key: str) -> dict[int, float]:
        return {item.stage.epoch: item.values[key] for item in self.reports if key in item.values}

    @cached_property
    def trained(self) -> int:
        return max(self.run.trained(), default=0)

    @cached_property
    def evaluations(self) -> dict[str, list[Score]]:
        """In order of epoch, for each VARIANT and DATASET/VARIANT."""
        found = {}
        for label, by_epoch in accuracies(self.reports).items():
            errors = self.curve(f"eval/{label}/accuracy_stderr")
            found[label] = [Score(epoch, value, errors.get(epoch)) for epoch, value in by_epoch.items()]
        return found

    @cached_property
    def scores(self) -> dict[str, dict[str, Score]]:
        """Each evaluation's MOMENTS. Of equal scores the latest is best, as it is for checkpoints."""
        return {
            label: {
                "first": scores[0],
                "best": max(scores, key=lambda score: (score.accuracy, score.epoch)),
                "last": scores[-1],
            }
            for label, scores in self.evaluations.items()
        }

    @cached_property
    def spans(self) -> dict[Stage, list[Span]]:
        """Of every finished stage, with the evaluation that ended a run which was later extended."""
        run, shards = self.run, {stage.name: stage.shards for stage in self.graph.stages}
        stages = [self.graph.stages[0]] + [
            Stage(name, epoch, count)
            for epoch in run.epochs()
            for name, count in shards.items()
            if name != "prepare" and (run.epoch(epoch) / name).exists()
        ]
        return {stage: found for stage in stages if (found := spans(run, stage))}

    @property
    def gpu_hours(self) -> float:
        return sum(map(gpu_seconds, self.spans.values())) / 3600


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Summary]

    @cached_property
    def differing(self) -> list[str]:
        return differing([each.settings for each in self.runs])

    @cached_property
    def telling(self) -> list[str]:
        return telling([each.settings for each in self.runs])

    def label(self, summary: Summary) -> str:
        """What sets a run apart, or its name if nothing does."""
        labels = [
            " ".join(f"{short_key(key)}={shown(each.settings.get(key))}" for key in self.telling)
            for each in (summary, *self.runs)
        ]
        return labels[0] if labels[0] and labels.count(labels[0]) == 2 else summary.run.name

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "run": each.run.name,
                "path": str(each.run.path),
                "state": each.state,
                "epochs_trained": each.trained,
                "gpu_hours": each.gpu_hours,
                "settings": {key: each.settings.get(key) for key in self.differing},
                "scores": {
                    label: {moment: asdict(score) for moment, score in moments.items()}
                    for label, moments in each.scores.items()
                },
            }
            for each in self.runs
        ]

    def write_csv(self, file: TextIO) -> None:
        """A row for each run and evaluation."""
        own = ("run", "path", "state", "epochs_trained", "gpu_hours")
        measures = [(moment, part) for moment in MOMENTS for part in ("accuracy", "stderr", "epoch")]
        rows: list[list[object]] = [[*own, *self.differing, "evaluation", *map("_".join, measures)]]
        for record in self.records():
            settings = [
                shown(value) if isinstance(value, bool | list | Mapping) else value
                for value in record["settings"].values()
            ]
            for label, moments in (record["scores"] or {None: {}}).items():
                scores = [moments.get(moment, {}).get(part) for moment, part in measures]
                rows.append([*(record[key] for key in own), *settings, label, *scores])
        # With all text quoted, a spreadsheet that splits at semicolons finds no further cell inside it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([map(spreadsheet_cell, row) for row in rows])
