"""What `rlx report` knows about each run, and its JSON and CSV forms."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TextIO

from rlx.config.schema import Config
from rlx.plan import Graph, Stage, plan
from rlx.reporting.outcomes import task_accuracies
from rlx.reporting.settings import Settings, differing, flat_settings, short_key, shown, telling
from rlx.reporting.text import spreadsheet_cell
from rlx.runs.activity import unpublished_gpu_seconds
from rlx.runs.directory import Run
from rlx.runs.evaluations import Evaluation, evaluations
from rlx.runs.metrics import Report, accuracies, dropped_note, reports, validation_label
from rlx.runs.origin import origin_of
from rlx.runs.timing import Span, gpu_seconds, spans
from rlx.tree import grouped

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
    cfg: Config
    state: str

    @cached_property
    def graph(self) -> Graph:
        return plan(self.cfg)

    @cached_property
    def settings(self) -> Settings:
        """Two runs can name one file, and have read different contents. A fork has its parent's model."""
        origin = origin_of(self.run)
        replaced = origin.replaced | {"fork.epoch": origin.epochs_before} if origin else {}
        digests = {key: digest for key, digest in self.run.pins.digests.items() if key not in replaced}
        contents = {f"{key}.contents": digest[:8] for key, digest in digests.items()}
        return flat_settings(self.cfg) | replaced | contents

    @cached_property
    def reports(self) -> list[Report]:
        """Training's own, and then those of `rlx eval`."""
        return reports(self.run, self.graph) + [each.report for each in self.later if each.report]

    @cached_property
    def later(self) -> list[Evaluation]:
        return evaluations(self.run)

    def task_accuracies(self, label: str, epoch: int) -> dict[str, float]:
        for each in self.later:
            if each.origin.epoch == epoch and each.report and f"eval/{label}/accuracy" in each.report.values:
                return task_accuracies(each.launch.run, each.stage, label.removeprefix(f"{each.label}/"))
        return task_accuracies(self.run, replace(self.graph.evaluations[0], epoch=epoch), label)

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
        guide = {score.epoch: score.accuracy for score in self.evaluations.get(self.validation or "", [])}

        def best(scores: list[Score]) -> Score:
            if self.validation:
                return max(scores, key=lambda score: (guide.get(score.epoch, -1), score.epoch))
            return max(scores, key=lambda score: (score.accuracy, score.epoch))

        return {
            label: {"first": scores[0], "best": best(scores), "last": scores[-1]}
            for label, scores in self.evaluations.items()
        }

    @cached_property
    def validation(self) -> str | None:
        """The evaluation on which the best epoch is chosen. Without one, each has its own best."""
        return validation_label(self.cfg)

    @property
    def choice_of_best(self) -> str:
        if self.validation:
            return f"The best epoch is chosen on validation ({self.validation}), where it is optimistic."
        return "With no validation set, the best epoch is chosen on the reported scores, so it is optimistic."

    @cached_property
    def dropped(self) -> dict[str, int]:
        """For each evaluation, the tasks that its scores leave out for over-long prompts."""
        return {
            label: int(max(self.curve(f"eval/{label}/dropped").values(), default=0)) for label in self.scores
        }

    @cached_property
    def notes(self) -> list[str]:
        origin = origin_of(self.run)
        return [*([str(origin)] if origin and origin.kind == "fork" else []), *self.caveats]

    @cached_property
    def caveats(self) -> list[str]:
        """What a reader of the scores must know."""
        values = {key: value for item in self.reports for key, value in item.values.items()}
        dropped = [f"{label}* {note}" for label in self.scores if (note := dropped_note(values, label))]
        return [*dropped, *filter(None, [self.run.reward_note])]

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
        return (sum(map(gpu_seconds, self.spans.values())) + unpublished_gpu_seconds(self.run)) / 3600


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Summary]

    @cached_property
    def differing(self) -> list[str]:
        return differing([each.settings for each in self.runs])

    @cached_property
    def telling(self) -> list[str]:
        return telling([each.settings for each in self.runs])

    @cached_property
    def choices_of_best(self) -> list[str]:
        """How `best` was chosen, with the runs' numbers unless it is the same for all."""
        numbered = [(number, each) for number, each in enumerate(self.runs, 1) if each.scores]
        ways = grouped(numbered, lambda pair: pair[1].choice_of_best)
        return [
            f"#{','.join(str(number) for number, _ in runs)}: " * (len(ways) > 1) + way
            for way, runs in ways.items()
        ]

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
                "best_chosen_on": each.validation,
                "forked_from": _lineage(each.run),
                "dropped": each.dropped,
                "reward_corrected_from": [change["epoch"] for change in each.run.pins.reward_changes],
            }
            for each in self.runs
        ]

    def write_csv(self, file: TextIO) -> None:
        """A row for each run and evaluation."""
        own = ("run", "path", "state", "epochs_trained", "gpu_hours")
        measures = [(moment, part) for moment in MOMENTS for part in ("accuracy", "stderr", "epoch")]
        rows: list[list[object]] = [
            [*own, *self.differing, "evaluation", *map("_".join, measures), "dropped"]
        ]
        for record in self.records():
            settings = [
                shown(value) if isinstance(value, bool | list | Mapping) else value
                for value in record["settings"].values()
            ]
            for label, moments in (record["scores"] or {None: {}}).items():
                scores = [moments.get(moment, {}).get(part) for moment, part in measures]
                rows.append(
                    [*(record[key] for key in own), *settings, label, *scores, record["dropped"].get(label)]
                )
        # With all text quoted, a spreadsheet that splits at semicolons finds no further cell inside it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([map(spreadsheet_cell, row) for row in rows])


def _lineage(run: Run) -> dict[str, Any] | None:
    if not (origin := origin_of(run)):
        return None
    return {
        "id": origin.id,
        "path": origin.path,
        "epoch": origin.epoch,
        "optimizer_state": bool(origin.state),
    }
