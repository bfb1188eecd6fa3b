"""The geometry of the page's charts, in pixels. The template draws it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlx.plan import Stage
from rlx.reporting.comparison import Summary
from rlx.reporting.text import duration
from rlx.runs.timing import Span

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
    epoch: int
    value: float
    error: float = 0.0


@dataclass(frozen=True)
class Chart:
    title: str
    # By the run's place in the comparison.
    lines: dict[int, list[Point]]
    x: Axis
    y: Axis

    def place(self, point: Point, errors: int = 0) -> tuple[float, float]:
        return self.x.at(point.epoch), round(CURVE_HEIGHT - self.y.at(point.value + errors * point.error), 1)

    def path(self, points: Sequence[Point], errors: int = 0) -> str:
        return " ".join("{},{}".format(*self.place(point, errors)) for point in points)

    def band(self, points: Sequence[Point]) -> str:
        return f"{self.path(points, 1)} {self.path(points[::-1], -1)}"


def curves(runs: Sequence[Summary]) -> Iterator[Chart]:
    series: dict[str, dict[int, list[Point]]] = {}
    for place, run in enumerate(runs):
        for label, scores in run.evaluations.items():
            series.setdefault(f"Evaluation accuracy, {label} (%)", {})[place] = [
                Point(score.epoch, 100 * score.accuracy, 100 * (score.stderr or 0)) for score in scores
            ]
    for key, title in _TRAINING.items():
        for place, run in enumerate(runs):
            if points := [Point(*pair) for pair in run.curve(key).items() if math.isfinite(pair[1])]:
                series.setdefault(title, {})[place] = points
    for title, lines in series.items():
        points = [point for line in lines.values() for point in line]
        x = Axis.around([0, *(point.epoch for point in points)], CURVE_WIDTH, whole=True)
        y = Axis.around([each.value + sign * each.error for each in points for sign in (-1, 1)], CURVE_HEIGHT)
        yield Chart(title, lines, x, y)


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
