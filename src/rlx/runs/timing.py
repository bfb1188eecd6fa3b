"""How long each stage queued, loaded and worked. Unlike its other metrics, these differ from run to run."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from rlx.plan import Stage
from rlx.runs.directory import Run
from rlx.runs.manifest import DamagedFile, is_published, read_manifest, read_record

log = logging.getLogger(__name__)

# Where early releases kept what is now in the manifest.
TIME = "_time.json"


@dataclass(frozen=True)
class Span:
    """The attempt that published one unit. Times are in seconds, and instants since 1970."""

    # When its inputs were there and the run had been launched.
    ready: float
    started: float
    ended: float
    # Starting the process, importing, and reading models.
    loading: float
    # Its share of the GPUs that were held.
    gpus: float
    # Whether the same ranks did all of the stage's units, and so were held until the last one ended.
    together: bool
    # Sampled or trained on.
    tokens: float

    @property
    def working(self) -> float:
        return self.ended - self.started - self.loading


class Clock:
    """Times one rank's stages. The first is charged with the time since `born`."""

    def __init__(self, launched: float = 0.0, born: float | None = None, has_gpu: bool = False) -> None:
        self._launched, self._born, self._has_gpu = launched, born, has_gpu
        self._started, self._loading, self._share = time.time(), 0.0, (0.0, False)

    def start(self, ranks: int, units: int) -> None:
        now = time.time()
        self._started, self._born = self._born or now, None
        self._loading = now - self._started
        self._share = ranks * self._has_gpu / units, units > 1

    @contextmanager
    def loading(self) -> Iterator[None]:
        before = time.time()
        yield
        self._loading += time.time() - before

    def span(self, inputs: Sequence[Path], tokens: float) -> dict[str, Any]:
        """For the manifest of an output that is about to be published."""
        # A checkpoint that is written in the background is published well after its stage has ended.
        made = (
            each.timing["ended"] if each.timing else each.published for each in map(read_manifest, inputs)
        )
        ready = max([self._launched, *made])
        # A lane's first stage may have waited for the other lane since the process began.
        started = max(self._started, ready)
        loading = max(0.0, self._loading - (started - self._started))
        return asdict(Span(ready or started, started, time.time(), loading, *self._share, tokens))


def spans(run: Run, stage: Stage) -> list[Span]:
    """One for each unit, or none until all are published."""
    found = list(takewhile(bool, (span_of(run.output(unit)) for unit in reversed(stage.units))))
    return list(filter(None, reversed(found))) if len(found) == len(stage.units) else []


def span_of(folder: Path) -> Span | None:
    if not is_published(folder):
        return None
    try:
        manifest = read_manifest(folder)
        if TIME in manifest.sizes:
            return read_record(folder / TIME, Span)
    except (DamagedFile, FileNotFoundError) as error:
        log.warning("A stage's times are left out: %s", error)
        return None
    return Span(**manifest.timing) if manifest.timing else None


def gpu_seconds(found: Sequence[Span]) -> float:
    """Of one stage."""
    last = max((span.ended for span in found), default=0)
    return sum(((last if span.together else span.ended) - span.started) * span.gpus for span in found)


def time_metrics(stage: Stage, found: Sequence[Span]) -> dict[str, float]:
    """An array's shards work side by side, so its times are those of its slowest."""
    working = max(span.working for span in found)
    values = {
        "queued_s": fmean(span.started - span.ready for span in found),
        "loading_s": fmean(span.loading for span in found),
        "working_s": working,
    }
    if (tokens := sum(span.tokens for span in found)) and working > 0:
        values["tokens_per_s"] = tokens / working
    return {f"time/{stage.name}/{name}": value for name, value in values.items()}
