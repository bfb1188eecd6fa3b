"""What each rank is doing inside its stage.

A rank renews its record every few seconds, and removes it when its work is published. So the records that
remain are those of running attempts, and of attempts that failed or were stopped.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rlx import meter
from rlx.errors import RlxError
from rlx.plan import Stage
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.manifest import DamagedFile, read_record
from rlx.runs.publish import write_json
from rlx.runs.timing import span_of

log = logging.getLogger(__name__)

INTERVAL_S = 5
_FOLDER = "activity"


@dataclass(frozen=True)
class Activity:
    stage: str
    epoch: int
    # The paths of the outputs that it works on.
    units: list[str]
    has_gpu: bool
    started: float
    updated: float
    # Each `meter.Count`, by what it counts.
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)
    stopped: bool = False


class ActivityRecorder:
    """Keeps one rank's record while it is entered. `unit` is the path of a job's one output."""

    def __init__(self, launch: Launch, unit: str | None, has_gpu: bool, born: float) -> None:
        self._file = launch.path / _FOLDER / f"{uuid.uuid4().hex[:12]}.json"
        self._unit, self._has_gpu, self._born = unit, has_gpu, born
        self._now: Activity | None = None
        self._left = threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._has_warned = False

    def __enter__(self) -> "ActivityRecorder":
        self._thread.start()
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._left.set()
        self._thread.join()
        if error:
            self._write(stopped=True)
        else:
            self._file.unlink(missing_ok=True)

    def begin(self, stage: Stage) -> None:
        started = time.time() if self._now else self._born
        units = [self._unit] if self._unit else [unit.path for unit in stage.units]
        meter.counts.clear()
        self._now = Activity(stage.name, stage.epoch, units, self._has_gpu, started, started)

    def _renew(self) -> None:
        while not self._left.wait(INTERVAL_S):
            self._write()

    def _write(self, stopped: bool = False) -> None:
        if not (now := self._now):
            return
        counts = {what: asdict(count) for what, count in meter.counts.copy().items()}
        try:
            write_json(self._file, asdict(replace(now, updated=time.time(), counts=counts, stopped=stopped)))
        except (RlxError, OSError) as error:
            if not self._has_warned:
                log.warning("`rlx status` cannot be told this stage's progress: %s", error)
            self._has_warned = True


def activities(launch: Launch) -> Iterator[Activity]:
    for file in sorted((launch.path / _FOLDER).glob("[!.]*.json")):
        try:
            yield read_record(file, Activity)
        except FileNotFoundError:
            continue
        except DamagedFile as error:
            log.warning("A rank's progress is left out: %s", error)


def unpublished_gpu_seconds(run: Run) -> float:
    """Of the attempts that failed, were stopped or are still running."""
    found = (each for launch in Launch.all(run) for each in activities(launch) if each.has_gpu)
    return sum(each.updated - each.started for each in found if not _was_published(run, each))


def _was_published(run: Run, activity: Activity) -> bool:
    """A rank may be killed between publishing and renewing its record. Its outputs then count its time."""
    spans = (span_of(run.path / unit) for unit in activity.units)
    return all(span and span.started <= activity.updated for span in spans)
