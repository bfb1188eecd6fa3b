"""`rlx report --seeds`: runs that differ only in their seed as one row, and rows against a baseline."""

import csv
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TextIO

import numpy as np

from rlx.config.identity import affects_results
from rlx.errors import RlxError
from rlx.plugins import is_file
from rlx.reporting.comparison import Summary
from rlx.reporting.settings import Settings, differing, short_key, shown, telling
from rlx.reporting.statistics import Difference, paired_difference
from rlx.reporting.text import spreadsheet_cell
from rlx.runs.origin import seedless
from rlx.tree import grouped


def stderr(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


@dataclass(frozen=True)
class Cell:
    """One evaluation's last accuracy, over the seeds that have completed or have got furthest."""

    label: str
    runs: list[Summary]

    @property
    def epochs(self) -> list[int]:
        """They differ where runs stopped early, or each was evaluated at its best."""
        return [each.evaluations[self.label][-1].epoch for each in self.runs]

    @property
    def when(self) -> str:
        return "-".join(map(str, dict.fromkeys([min(self.epochs), max(self.epochs)])))

    @property
    def values(self) -> list[float]:
        return [each.evaluations[self.label][-1].accuracy for each in self.runs]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def stderr(self) -> float | None:
        return stderr(self.values)

    @cached_property
    def by_task(self) -> list[dict[str, float]]:
        return [run.task_accuracies(self.label, at) for run, at in zip(self.runs, self.epochs, strict=True)]

    def minus(self, other: "Cell") -> Difference | None:
        """On the tasks that every run of both has, if there are any."""
        shared = sorted(set(self.by_task[0]).intersection(*self.by_task, *other.by_task))
        ours, theirs = ([[run[task] for task in shared] for run in side.by_task] for side in (self, other))
        return paired_difference(np.array(ours), np.array(theirs)) if shared else None

    def __str__(self) -> str:
        return f"{100 * self.mean:.1f}" + ("" if self.stderr is None else f" ± {100 * self.stderr:.1f}")


@dataclass(frozen=True, eq=False)
class Row:
    # One for each seed, in their order.
    runs: list[Summary]
    # Further runs of those seeds, which are no new evidence.
    repeats: list[Summary]

    @classmethod
    def of(cls, runs: Sequence[Summary]) -> "Row":
        by_seed = grouped(
            sorted(runs, key=lambda each: (each.cfg.seed, -each.trained)), lambda each: each.cfg.seed
        )
        return cls(
            [same[0] for same in by_seed.values()], [run for same in by_seed.values() for run in same[1:]]
        )

    @cached_property
    def settings(self) -> Settings:
        return {key: value for key, value in self.runs[0].settings.items() if key != "seed"}

    @cached_property
    def cells(self) -> dict[str, Cell]:
        found = {}
        for label in dict.fromkeys(label for each in self.runs for label in each.evaluations):
            last = [
                (each.evaluations[label][-1].epoch, each) for each in self.runs if label in each.evaluations
            ]
            epoch = max(epoch for epoch, _ in last)
            found[label] = Cell(
                label, [each for at, each in last if at == epoch or each.state == "completed"]
            )
        return found


@dataclass(frozen=True)
class Study:
    runs: Sequence[Summary]
    # Each SETTING=VALUE that the baseline's runs have.
    baseline: Sequence[str] = ()

    @cached_property
    def rows(self) -> list[Row]:
        def kind(each: Summary) -> str:
            return json.dumps([seedless(each.run), each.cfg.epochs], sort_keys=True)

        return [Row.of(runs) for runs in grouped(self.runs, kind).values()]

    @cached_property
    def telling(self) -> list[str]:
        return telling([row.settings for row in self.rows])

    def value(self, row: Row, key: str) -> str:
        """A plug-in is shown without its folder, unless only that tells two apart."""
        texts = {shown(each.settings.get(key)) for each in self.rows}
        short = {text: Path(text).name if is_file(text) else text for text in texts}
        text = shown(row.settings.get(key))
        return short[text] if len(set(short.values())) == len(texts) else text

    def label(self, row: Row) -> str:
        told = " ".join(f"{short_key(key)}={self.value(row, key)}" for key in self.telling)
        return told or row.runs[0].cfg.trainer.name

    @cached_property
    def baselines(self) -> list[Row]:
        rows = self.rows if self.baseline else []
        for text in self.baseline:
            key, equals, value = text.partition("=")
            key = key if any(key in row.settings for row in rows) else f"{key}.name"
            if not (equals and any(key in row.settings for row in rows)):
                example = f"{short_key(self.telling[0])}=" if self.telling else "trainer="
                raise RlxError(
                    f"--baseline {text} names no setting and value. Give one, such as {example}VALUE."
                )
            had = ", ".join(dict.fromkeys(shown(row.settings.get(key)) for row in rows))
            if not (rows := [row for row in rows if _has(row.settings.get(key), value)]):
                raise RlxError(f"No run has {text}, so there is no baseline. They have {had}.")
        return rows

    def baseline_of(self, row: Row) -> Row | None:
        """Of several baselines, as in a sweep over models too, the one that is most like the row."""
        if not self.baselines or row in self.baselines:
            return None
        distances = [
            sum(map(affects_results, differing([row.settings, each.settings]))) for each in self.baselines
        ]
        nearest = [each for each, far in zip(self.baselines, distances, strict=True) if far == min(distances)]
        if len(nearest) > 1:
            raise RlxError(
                f"[{self.label(row)}] could be compared with [{'] or ['.join(map(self.label, nearest))}]. "
                "Choose with another --baseline."
            )
        return nearest[0]

    @cached_property
    def differences(self) -> dict[tuple[Row, str], Difference | None]:
        """For each evaluation that a row shares with its baseline."""
        return {
            (row, label): cell.minus(base.cells[label])
            for row in self.rows
            if (base := self.baseline_of(row))
            for label, cell in row.cells.items()
            if label in base.cells
        }

    def against(self, row: Row, label: str) -> str:
        """The difference in points, with its interval."""
        if not (found := self.differences.get((row, label))):
            return "baseline" * (row in self.baselines)
        low, high = found.interval or (0, 0)
        return f"{100 * found.mean:+.1f}" + f" [{100 * low:+.1f}, {100 * high:+.1f}]" * bool(found.interval)

    @property
    def legend(self) -> list[str]:
        lines = ["Accuracy is the last evaluation's, in per cent: the mean ± one standard error over seeds."]
        paired = "A difference is in points, paired by task. Its 95% interval counts both seeds and tasks."
        return lines + [paired] * bool(self.baseline)

    def notes(self, row: Row) -> list[str]:
        """What a reader of the row must know."""
        notes = [f"{each.run.name} repeats seed {each.cfg.seed}, and is left out" for each in row.repeats]
        for label, cell in row.cells.items():
            if behind := [str(each.cfg.seed) for each in row.runs if each not in cell.runs]:
                notes.append(
                    f"{label} leaves out seed {', '.join(behind)}, with no score at epoch {cell.when}"
                )
            if (row, label) not in self.differences:
                continue
            if not (found := self.differences[row, label]):
                notes.append(f"{label} has no task in common with the baseline's")
                continue
            base = self.baseline_of(row)
            assert base
            if any(len(tasks) > found.tasks for tasks in (*cell.by_task, *base.cells[label].by_task)):
                notes.append(
                    f"the difference in {label} is on the {found.tasks} tasks that all the runs have"
                )
            if not found.counts_seeds:
                notes.append("a side with one seed cannot show how seeds vary, so the interval is too narrow")
        if unfinished := [
            str(each.cfg.seed) for each in row.runs if each.state not in ("completed", "unknown")
        ]:
            notes.append(f"seed {', '.join(unfinished)} has not finished")
        return list(dict.fromkeys([*notes, *(note for each in row.runs for note in each.notes)]))

    def _measures(self, row: Row, label: str) -> dict[str, Any]:
        cell, found = row.cells.get(label), self.differences.get((row, label))
        against = {"difference": found and found.mean, "interval": found and found.interval}
        return {
            "seeds": [each.cfg.seed for each in (cell or row).runs],
            "epochs": cell.epochs if cell else [],
            "mean": cell and cell.mean,
            "stderr": cell and cell.stderr,
        } | (against if self.baseline else {})

    def records(self) -> list[dict[str, Any]]:
        """The first evaluation's measures stand at the top of a row too."""
        keys = differing([row.settings for row in self.rows])
        return [
            {
                "settings": {key: row.settings.get(key) for key in keys},
                "runs": [each.run.name for each in row.runs],
                **({"baseline": row in self.baselines} if self.baseline else {}),
                "evaluation": next(iter(row.cells), None),
                **self._measures(row, next(iter(row.cells), "")),
                "evaluations": {label: self._measures(row, label) for label in row.cells},
                "notes": self.notes(row),
            }
            for row in self.rows
        ]

    def write_csv(self, file: TextIO) -> None:
        """A line for each row and evaluation."""
        against = ["difference", "interval_low", "interval_high"] * bool(self.baseline)
        lines: list[list[object]] = [
            [*self.telling, "evaluation", "seeds", "epoch", "mean", "stderr", *against]
        ]
        for row in self.rows:
            for label in row.cells or [""]:
                own = self._measures(row, label)
                line = [*(shown(row.settings.get(key)) for key in self.telling), label, len(own["seeds"])]
                line += [row.cells[label].when if label else None, own["mean"], own["stderr"]]
                lines.append(
                    line + ([own["difference"], *(own["interval"] or [None] * 2)] if against else [])
                )
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([map(spreadsheet_cell, line) for line in lines])


def _has(value: Any, typed: str) -> bool:
    """1e-4 is 0.0001, and a plug-in needs no folder."""
    if is_file(value):
        return f"/{value}".endswith(f"/{typed.removeprefix('./')}")
    try:
        return typed == shown(value) or (type(value) in (int, float) and float(typed) == value)
    except ValueError:
        return False
