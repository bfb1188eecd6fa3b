"""Brings TensorBoard's and W&B's copies of a run's metrics up to date. Safe to repeat, and to kill."""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlx.config.secrets import hide
from rlx.config.tracking import TrackingConfig
from rlx.errors import RlxError
from rlx.runs.directory import Run
from rlx.runs.evaluations import later_reports
from rlx.runs.launch import Launch
from rlx.runs.manifest import DamagedFile, read_record
from rlx.runs.metrics import Report, reports
from rlx.runs.publish import write_json
from rlx.runs.timing import spans, time_metrics
from rlx.tracking import tensorboard_view, wandb_view
from rlx.tracking.lease import lease

log = logging.getLogger(__name__)

# Each visit to W&B starts a process and logs in.
_WANDB_REST_S = 60


@dataclass(frozen=True)
class Sent:
    """What a view holds."""

    # Where it went, such as W&B's project.
    target: list[Any] = field(default_factory=list)
    # Counts the times that it was written afresh, since neither view can forget a value.
    edition: int = 0
    reports: list[str] = field(default_factory=list)
    # The latest launch, and how it had ended.
    moment: str = ""
    # Of TensorBoard's file, to tell whether a writer was killed in the middle of a record.
    size: int = 0
    time: float = 0.0
    problem: str | None = None


def update_views(launch: Launch, cfg: TrackingConfig, now: bool = False) -> dict[str, str]:
    """Returns why each view that is behind is so. With `now`, W&B does not wait for a good moment."""
    problems = {}
    for view in cfg.views:
        try:
            with lease(launch.run.path / view / ".lease") as renew:
                problem = _update(view, launch, cfg, now, renew)
        except (RlxError, OSError) as error:
            problem = str(error)
        if problem:
            log.warning("%s is behind, and will be caught up later: %s", view, problem)
            problems[view] = problem
    return problems


def _record(run: Run, view: str, cfg: TrackingConfig) -> Path:
    """A run may be followed online from the login node while it keeps an offline copy."""
    return run.path / view / (f"sent-{cfg.wandb.mode}.json" if view == "wandb" else "sent.json")


def read_sent(run: Run, view: str, cfg: TrackingConfig) -> Sent:
    file = _record(run, view, cfg)
    try:
        return read_record(file, Sent) if file.exists() else Sent()
    except DamagedFile as error:
        return Sent(problem=str(error))


def _update(
    view: str, launch: Launch, cfg: TrackingConfig, now: bool, renew: Callable[[], None]
) -> str | None:
    folder, sent = launch.run.path / view, read_sent(launch.run, view, cfg)
    # Read first, so that whatever it says has ended is in what is sent.
    outcome = launch.outcome()
    moment = f"{launch.number} {outcome.state if outcome else 'running'}"
    if view == "wandb" and not (now or outcome):
        resting = time.time() < sent.time + _WANDB_REST_S
        if cfg.wandb.mode == "offline" or resting:
            return None
    try:
        sent = _send(view, folder, launch, cfg, sent, moment, renew)
    except Exception as error:
        # Whatever went wrong, the metrics are safe in the run directory, and `rlx status` shows this.
        cause = str(error) if isinstance(error, RlxError) else f"{type(error).__name__}: {error}"
        sent = replace(sent, problem=hide(cause).splitlines()[0][:300])
    write_json(_record(launch.run, view, cfg), asdict(replace(sent, time=time.time())))
    return sent.problem


def _send(
    view: str,
    folder: Path,
    launch: Launch,
    cfg: TrackingConfig,
    sent: Sent,
    moment: str,
    renew: Callable[[], None],
) -> Sent:
    # A copy of a run gets an id of its own.
    launch.run.settle()
    target = [launch.run.record["id"], *(asdict(cfg.wandb).values() if view == "wandb" else ())]
    found, had = _everything(launch), set(sent.reports)
    new = [item for key, item in found.items() if key not in had]
    afresh = target != sent.target or not had <= found.keys()
    if view == "tensorboard":
        old = [found[key] for key in had & found.keys()]
        afresh |= tensorboard_view.size(folder, sent.edition) != sent.size
        afresh |= tensorboard_view.comes_late(new, old)
    elif cfg.wandb.mode == "offline":
        # Parts of one run that are uploaded one by one may overwrite each other.
        afresh |= bool(new) or moment != sent.moment or not wandb_view.offline_folders(folder)
    if not (afresh or new or moment != sent.moment):
        return replace(sent, problem=None)
    edition, items = sent.edition + afresh, list(found.values()) if afresh else new
    if view == "tensorboard":
        tensorboard_view.write(folder, edition, items, append=not afresh)
    else:
        wandb_view.send(folder, edition, items, launch, cfg.wandb, renew)
    return Sent(target, edition, list(found), moment, tensorboard_view.size(folder, edition))


def _everything(launch: Launch) -> dict[str, Report]:
    """By a digest of each report's values, in order of epoch."""
    run, begun = launch.run, {0, *launch.run.epochs()}
    found = {_digest(item, item.values): item for item in reports(run, launch.graph) + later_reports(run)}
    for stage in launch.graph.stages:
        if stage.epoch in begun and (times := spans(run, stage)):
            item = Report(stage, max(span.ended for span in times), time_metrics(stage, times))
            # A stage that is done again takes another time, and the first stays.
            found[_digest(item, "time")] = item
    return dict(sorted(found.items(), key=lambda pair: (pair[1].stage.epoch, pair[1].time)))


def _digest(item: Report, content: object) -> str:
    text = json.dumps([item.stage.name, item.stage.epoch, content], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
