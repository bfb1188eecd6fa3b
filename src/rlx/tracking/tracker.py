"""Updates MLflow in the background, so that a slow or dead store never holds up a run."""

import logging
import math
import threading
import time

from rlx.config.secrets import hide
from rlx.runs.directory import Run
from rlx.runs.evaluations import owning_launch
from rlx.runs.launch import Launch
from rlx.runs.manifest import DamagedFile, read_object
from rlx.runs.publish import write_json
from rlx.tracking.mirror import Mirror
from rlx.tracking.store import store_uri
from rlx.tracking.views import update_views

log = logging.getLogger(__name__)

_REST_S = 3
_UNFINISHED = "the last update did not finish"


class Tracker:
    def __init__(self, launch: Launch) -> None:
        launch = owning_launch(launch)
        self.run = launch.run
        self.mirror = Mirror(launch, store_uri(launch.cfg.tracking.uri, launch.run.path.parent))
        self._thread: threading.Thread | None = None
        self._due = False
        # Whether the latest update has yet to finish with MLflow. The other views follow that.
        self._mirroring = False
        self._rested_at = 0.0
        self._problem: str | None = None

    def poll(self, changed: bool) -> None:
        """Start an update if one is due. Never blocks."""
        self._due |= changed
        if (
            self._due
            and not (self._thread and self._thread.is_alive())
            and time.monotonic() >= self._rested_at
        ):
            self._start()

    def flush(self, patience: float = 300) -> str | None:
        """Update now. Returns why the store is behind, if it is."""
        deadline = time.monotonic() + patience
        if self._thread:
            self._thread.join(patience)
        is_stuck = self._thread is not None and self._thread.is_alive()
        if not is_stuck:
            self._start().join(max(0, deadline - time.monotonic()))
        if is_stuck or self._mirroring:
            self._record(_UNFINISHED)
        return self._problem

    def idle_s(self) -> float:
        """The time since any process last updated the run's copy, or tried to."""
        file = self.run.path / "tracking.json"
        return time.time() - file.stat().st_mtime if file.exists() else math.inf

    def _start(self) -> threading.Thread:
        self._due, self._mirroring = False, True
        self._thread = threading.Thread(target=self._update, daemon=True)
        self._thread.start()
        return self._thread

    def _update(self) -> None:
        try:
            self._record(None, self.mirror.update())
        except Exception as error:
            # Whatever went wrong, the metrics are safe in the run directory, and `rlx status` shows this.
            self._record(hide(f"{type(error).__name__}: {error}").splitlines()[0][:300])
            self._due = True
        self._mirroring = False
        update_views(self.mirror.launch, self.mirror.launch.cfg.tracking)
        self._rested_at = time.monotonic() + (20 * _REST_S if self._problem else _REST_S)

    def _record(self, problem: str | None, run_id: str | None = None) -> None:
        if problem and not self._problem:
            log.warning("MLflow is behind, and will be caught up later: %s", problem)
        self._problem = problem
        try:
            record = {"uri": hide(self.mirror.uri), "run_id": run_id, "problem": problem}
            write_json(self.run.path / "tracking.json", record)
        except OSError as error:
            log.warning("Cannot record the state of tracking: %s", error)


def tracking_problem(run: Run) -> str | None:
    file = run.path / "tracking.json"
    try:
        problem: str | None = read_object(file, ["problem"])["problem"] if file.exists() else None
    except DamagedFile as error:
        return str(error)
    return problem
