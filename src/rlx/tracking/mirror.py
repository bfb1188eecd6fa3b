"""Brings a run's MLflow copy up to date with its directory. Safe to repeat, and to kill."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.reporting.settings import short_label
from rlx.runs.evaluations import later_reports
from rlx.runs.launch import Launch
from rlx.runs.metrics import Report, reports
from rlx.runs.timing import spans, time_metrics
from rlx.tracking.describe import BATCH, attach, describe, is_final
from rlx.tracking.lease import lease
from rlx.tracking.store import ARTIFACTS, client_class, create_store, lease_folder, require_locks, sqlite_file

if TYPE_CHECKING:
    from mlflow.entities import Run as TrackedRun


class Mirror:
    def __init__(self, launch: Launch, uri: str) -> None:
        self.launch, self.uri = launch, uri
        self.file = sqlite_file(uri)
        # What the store is known to hold, by key and step. It spares a resident run most queries.
        self.known: dict[str, dict[int, float]] = {}
        self.known_run: str | None = None

    def update(self) -> str:
        """Returns MLflow's id of the run."""
        create_store(self.uri)
        make_client = client_class()
        # SQLite takes one writer at a time, and a server one for each run.
        with lease(lease_folder(self.file or self.launch.run.path / "tracking")) as renew:
            if self.file:
                require_locks(self.file)
            self.client = make_client(self.uri)
            tracked = self._find_or_create()
            later = later_reports(self.launch.run)
            if is_final(tracked, self.launch) and (not later or self._forward(tracked, later, renew)):
                return str(tracked.info.run_id)
            # Read first, so that whatever it says has ended is in what is sent.
            outcome = self.launch.outcome()
            found = reports(self.launch.run, self.launch.graph)
            if not self._forward(tracked, found + later, renew):
                # MLflow cannot forget a metric, so a run whose epochs were redone is written afresh.
                self.client.delete_run(tracked.info.run_id)
                tracked = self._find_or_create()
                self._forward(tracked, found + later, renew)
            describe(self.client, tracked, self.launch, outcome)
            renew()
            # Last, since artifacts may live in a place that is harder to reach.
            attach(self.client, tracked, self.launch, outcome, found)
            return str(tracked.info.run_id)

    def _find_or_create(self) -> "TrackedRun":
        run = self.launch.run
        experiment = self._experiment()
        same = self._find(experiment)
        # A copy holds its original's id until now. The store may know where that has been moved to.
        seen_at = same and same.data.tags.get("rlx.directory")
        run.settle([Path(seen_at)] if seen_at else [])
        if not same or same.data.tags["rlx.id"] != run.record["id"]:
            same = self._find(experiment)
        if same:
            return same
        started = int(run.record["created"] * 1000)
        name = (not run.copied_from and short_label(run.record.get("label", ""))) or run.name
        return self.client.create_run(experiment, started, {"rlx.id": run.record["id"]}, name[:250])

    def _find(self, experiment: str) -> "TrackedRun | None":
        query = f"tags.`rlx.id` = '{self.launch.run.record['id']}'"
        return next(iter(self.client.search_runs([experiment], query, max_results=1)), None)

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.launch.cfg.tracking.experiment
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
            # A deleted experiment keeps its name and takes no runs, and only an active one can be renamed.
            self.client.restore_experiment(found.experiment_id)
            self.client.rename_experiment(found.experiment_id, f"{name} (deleted, {found.experiment_id})")
            self.client.delete_experiment(found.experiment_id)
        # Left to itself, MLflow keeps artifacts in the working directory of whoever came first.
        artifacts = (self.file.parent / ARTIFACTS).as_uri() if self.file else None
        try:
            return str(self.client.create_experiment(name, artifacts))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._experiment()

    def _forward(self, tracked: "TrackedRun", found: list[Report], renew: Callable[[], None]) -> bool:
        """Send what is missing. False if the store holds a value that is no longer true."""
        from mlflow.entities import Metric

        run_id = tracked.info.run_id
        if self.known_run != run_id:
            self.known = {
                key: {metric.step: metric.value for metric in self.client.get_metric_history(run_id, key)}
                for key in tracked.data.metrics
            }
        self.known_run = None
        missing = []
        for item in (*found, *self._new_times()):
            for key, value in {_metric_name(key): value for key, value in item.values.items()}.items():
                stored = self.known.setdefault(key, {})
                if item.stage.epoch not in stored:
                    stored[item.stage.epoch] = value
                    missing.append(Metric(key, value, int(item.time * 1000), item.stage.epoch))
                elif not math.isclose(stored[item.stage.epoch], value, rel_tol=1e-12):
                    return False
        for start in range(0, len(missing), BATCH):
            renew()
            self.client.log_batch(run_id, metrics=missing[start : start + BATCH])
        self.known_run = run_id
        return True

    def _new_times(self) -> Iterator[Report]:
        """A stage that is done again takes another time, and the first stays."""
        begun = {0, *self.launch.run.epochs()}
        for stage in self.launch.graph.stages:
            is_new = stage.epoch in begun and stage.epoch not in self.known.get(
                f"time/{stage.name}/working_s", ()
            )
            if is_new and (found := spans(self.launch.run, stage)):
                yield Report(stage, max(span.ended for span in found), time_metrics(stage, found))


def _metric_name(key: str) -> str:
    """Users name their rewards' parts, and one name that MLflow refuses would hold up all the others."""
    parts = re.sub(r"[^/\w.\- :]", "_", key)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
