"""Brings a run's MLflow copy up to date with its directory. Safe to repeat, and to kill."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rlx.reporting.settings import short_label
from rlx.runs.launch import Launch
from rlx.runs.metrics import Report, reports
from rlx.runs.timing import spans, time_metrics
from rlx.tracking.describe import BATCH, attach, describe, is_final
from rlx.tracking.lease import lease
from rlx.tracking.store import ARTIFACTS, client_class, create_store, lease_folder, sqlite_file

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
            self.client = make_client(self.uri)
            tracked = self._find_or_create()
            if is_final(tracked, self.launch):
                return str(tracked.info.run_id)
            # Read first, so that whatever it says has ended is in what is sent.
            outcome = self.launch.outcome()
            found = reports(self.launch.run, self.launch.graph)
            if not self._forward(tracked, found, renew):
                # MLflow cannot forget a metric, so a run whose epochs were redone is written afresh.
                self.client.delete_run(tracked.info.run_id)
                tracked = self._find_or_create()
                self._forward(tracked, found, renew)
            describe(self.client, tracked, self.launch, outcome)
            renew()
            # Last, since artifacts may live in a place that is harder to reach.
            attach(self.client, tracked, self.launch, outcome, found)
            return str(tracked.info.run_id)

    def _find_or_create(self) -> "TrackedRun":
        run = self.launch.run
        experiment = self._experiment()
        same = self.client.search_runs([experiment], f"tags.`rlx.id` = '{run.record['id']}'", max_results=1)
        if same:
            return same[0]
        started = int(run.record["created"] * 1000)
        name = short_label(run.record.get("label", "")) or run.name
        return self.client.create_run(experiment, started, {"rlx.id": run.record["id"]}, name[:250])

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.launch.cfg.tracking.experiment
        if found := self.client.get_experiment_by_name(name):
            return str(found.experiment_id)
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
            for key, value in item.values.items():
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
