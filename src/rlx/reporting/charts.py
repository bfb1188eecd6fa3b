"""The geometry of the page's charts, in pixels. The template draws it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from rlx.plan import Stage
from rlx.reporting.comparison import Summary
from rlx.reporting.seeds import stderr
from rlx.reporting.text import duration
from rlx.runs.metrics import accuracies
from rlx.runs.timing import Span
from rlx.tree import grouped

# The plotting areas.
CURVE_WIDTH, CURVE_HEIGHT, TIMELINE_WIDTH = 440, 200, 940
# Metrics that get a chart, if any run has them.
_TRAINING = {
    "train/reward": "Training reward",
    "train/preference_accuracy": "Pairs ranked right",
    "train/loss": "Loss",
    "train/length": "Tokens in a completion",
    "train/grad_norm": "Gradient norm",
}
# Those that each of several training sets gets.
_OWN = ("reward", "accuracy")
_TIME_UNITS = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float
    pixels: int

    @classmethod
    def around(cls, values: Sequence[float], pixels: int, whole: bool = False) -> "Axis":
        """With about five round ticks. One for `whole` numbers ends at the last value."""
        low, high = min(values), max(values)
        if math.isclose(low, high):
            high = low + (1 if whole else abs(low) or 1)
        rough = max((high - low) / 6, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        end = high if whole else math.ceil(high / step) * step
        return cls(math.floor(low / step) * step, end, step, pixels)

    def at(self, value: float) -> float:
        return round(self.pixels * (value - self.low) / (self.high - self.low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        count = math.floor((self.high - self.low) / self.step + 1e-9) + 1
        first = round(self.low / self.step)
        values = [(first + number) * self.step for number in range(count)]
        return [(self.at(value), f"{value:.6g}") for value in values]


@dataclass(frozen=True)
class Point:
    x: float
    value: float
    error: float = 0.0
    # What it is, where its place does not say.
    note: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    # By the place of the run, or of its seeds' row, in the comparison.
    lines: dict[int, list[Point]]
    x: Axis
    y: Axis
    x_title: str = "epoch"

    def place(self, point: Point, errors: int = 0) -> tuple[float, float]:
        return self.x.at(point.x), round(CURVE_HEIGHT - self.y.at(point.value + errors * point.error), 1)

    def path(self, points: Sequence[Point], errors: int = 0) -> str:
        return " ".join("{},{}".format(*self.place(point, errors)) for point in points)

    def band(self, points: Sequence[Point]) -> str:
        return f"{self.path(points, 1)} {self.path(points[::-1], -1)}"


def curves(groups: Sequence[Sequence[Summary]]) -> Iterator[Chart]:
    """A line for each group of seeds. A lone run's band is its standard error over tasks."""
    runs = [run for group in groups for run in group]
    starred = {label for run in runs for label, count in run.dropped.items() if count}
    titles = _TRAINING | _parts(runs)
    for x_title, lines_of in (("epoch", partial(_by_epoch, starred, titles)), ("tokens a step", _by_speed)):
        series: dict[str, dict[int, list[Point]]] = {}
        for place, group in enumerate(groups):
            pairs = [pair for run in group for pair in lines_of(run)]
            for title, same in grouped(pairs, lambda pair: pair[0]).items():
                series.setdefault(title, {})[place] = _mean([line for _, line in same], len(group) > 1)
        for title, lines in sorted(series.items(), key=lambda pair: pair[0] in titles.values()):
            points = [point for line in lines.values() for point in line]
            whole = x_title == "epoch"
            x = Axis.around([0] * whole + [point.x for point in points], CURVE_WIDTH, whole)
            ends = [each.value + sign * each.error for each in points for sign in (-1, 1)]
            yield Chart(title, lines, x, Axis.around(ends, CURVE_HEIGHT), x_title)


def _mean(lines: Sequence[list[Point]], over_seeds: bool) -> list[Point]:
    found = []
    for same in grouped(
        (point for line in lines for point in line), lambda each: each.note or each.x
    ).values():
        values = [point.value for point in same]
        error = (stderr(values) or 0) if over_seeds else same[0].error
        found.append(Point(fmean(point.x for point in same), fmean(values), error, same[0].note))
    return sorted(found, key=lambda point: point.x)


def _by_epoch(starred: set[str], titles: dict[str, str], run: Summary) -> Iterator[tuple[str, list[Point]]]:
    later = accuracies(each.report for each in run.later if each.report)
    for label, scores in run.evaluations.items():
        if len(scores) > 1 or label not in later:
            points = [Point(score.epoch, 100 * score.accuracy, 100 * (score.stderr or 0)) for score in scores]
            yield f"Evaluation accuracy, {label}{'*' * (label in starred)} (%)", points
    for key, title in titles.items():
        if points := [Point(*pair) for pair in run.curve(key).items() if math.isfinite(pair[1])]:
            yield title, points


def _by_speed(run: Summary) -> Iterator[tuple[str, list[Point]]]:
    """A line through the later evaluations of one epoch that differ only in their decoding."""
    lines: dict[str, list[Point]] = {}
    for each in run.later:
        assert each.report
        decoding = [item for item in each.origin.changes if item.lstrip("+").startswith("decoding.")]
        rest = sorted(set(each.origin.changes) - set(decoding))
        for label in accuracies([each.report]) if decoding else ():
            own = {key.removeprefix(f"eval/{label}/"): value for key, value in each.report.values.items()}
            if "tokens_per_step" in own:
                what = " ".join([*rest, label.removeprefix(f"{each.label}/")])
                point = own["tokens_per_step"], 100 * own["accuracy"], 100 * own.get("accuracy_stderr", 0)
                title = f"Accuracy against tokens a step at epoch {each.origin.epoch}, {what} (%)"
                lines.setdefault(title, []).append(Point(*point, " ".join(decoding)))
    return ((title, points) for title, points in lines.items() if len(points) > 1)


def _parts(runs: Sequence[Summary]) -> dict[str, str]:
    """The titles of each dataset's curves, and of those of the rewards' components."""
    titles: dict[str, str] = {}
    for run in runs:
        datasets = [run.cfg.dataset.name, *run.cfg.datasets] if run.cfg.datasets else []
        owners = {"train/": "Training"} | {f"train/{name}/": f"Training on {name}" for name in datasets}
        owners |= {f"eval/{label}/": f"Evaluation, {label}" for label in run.evaluations}
        titles |= {
            f"train/{name}/{what}": f"Training on {name}: {what}" for name in datasets for what in _OWN
        }
        for key in dict.fromkeys(key for item in run.reports for key in item.values):
            owner, _, name = key.partition("components/")
            if name and owner in owners:
                titles[key] = f"{owners[owner]}: component {name}"
    return titles


@dataclass(frozen=True)
class Bar:
    title: str
    x: float
    # Pixels spent waiting before `x`, and from `x` on loading and in all.
    waiting: float
    loading: float
    width: float


@dataclass(frozen=True)
class Timeline:
    # A row for each name of stage, with its kind of job.
    rows: dict[tuple[str, str], list[Bar]]
    axis: Axis
    unit: str


def timeline(run: Summary) -> Timeline | None:
    if not run.spans:
        return None
    spans = [span for shards in run.spans.values() for span in shards]
    start = min(span.ready for span in spans)
    length = max(span.ended for span in spans) - start
    unit, seconds = next(pair for pair in _TIME_UNITS if length >= 4 * pair[1] or pair[1] == 1)
    axis = Axis.around([0, length / seconds], TIMELINE_WIDTH, whole=True)

    def bar(stage: Stage, shards: list[Span]) -> Bar:
        """From an array's first start to its last end."""
        first, ended = min(shards, key=lambda span: span.started), max(span.ended for span in shards)
        waiting, taken = first.started - first.ready, ended - first.started
        title = f"{stage}: waited {duration(waiting)}, took {duration(taken)}"
        title += f", of which {duration(first.loading)} loading"
        times = (first.started - start, waiting, first.loading, taken)
        return Bar(title, *(axis.at(each / seconds) for each in times))

    rows: dict[tuple[str, str], list[Bar]] = {}
    for stage, shards in run.spans.items():
        rows.setdefault((stage.name, stage.job), []).append(bar(stage, shards))
    return Timeline(rows, axis, unit)
