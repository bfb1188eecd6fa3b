"""The subcommands that act on one run directory."""

import json as json_module
import logging
import shutil
import sys
from pathlib import Path
from typing import Any

from rlx.cli.display import next_steps, print_table, print_tracking
from rlx.cli.progress import describe
from rlx.errors import RlxError
from rlx.launchers import ending
from rlx.launchers import status as run_status
from rlx.launchers.status import ENDED, StageStatus
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.metrics import reports
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

# Stages to show, around where the run is.
_SHOWN = 20


def status(run: Run, json: bool) -> None:
    now = run_status.status(run)
    if json:
        stages = [
            {"name": item.stage.name, "epoch": item.stage.epoch, "state": item.state, "job_id": item.job_id}
            for item in now.stages
        ]
        cause = {"cause": str(now.outcome)} if now.outcome and now.outcome.cause else {}
        print(json_module.dumps({"state": now.state, "stages": stages} | cause))
        return

    winding_up = " (winding up)" if now.outcome and now.state not in ENDED else ""
    print(f"{run.name}: {now.outcome or now.state}{winding_up}")
    if not now.launch:
        return
    here = next(
        (index for index, item in enumerate(now.stages) if item.state != "completed"), len(now.stages)
    )
    first = max(0, min(here - _SHOWN // 2, len(now.stages) - _SHOWN))
    shown = now.stages[first : first + _SHOWN]
    print_table(("stage", "epoch", "state", "shards", "job"), [_row(item) for item in shown])
    if len(shown) < len(now.stages):
        print(f"({len(shown)} of {len(now.stages)} stages; --json lists them all)")
    latest = {found.stage.name: found for found in reports(run, now.launch.graph)}
    for found in latest.values():
        print(describe(found, now.launch.cfg.epochs))
    print_tracking(now.launch)
    if now.state in ("failed", "cancelled"):
        print(next_steps(run.path))


def _row(item: StageStatus) -> tuple[Any, ...]:
    state = f"{item.state} ({item.reason})" if item.reason not in (None, "None") else item.state
    shards = f"{item.done}/{item.stage.shards}" if item.stage.shards else None
    return item.stage.name, item.stage.epoch, state, shards, item.job_id


def logs(run: Run) -> None:
    now = run_status.status(run)
    files: list[Path] = []
    if now.launch and now.outcome and now.outcome.log:
        files = [file for file in [now.launch.path / now.outcome.log] if file.exists()]
    elif now.launch:
        written = sorted(run.path.glob("launches/*/logs/*_log.out"), key=lambda file: file.stat().st_mtime)
        # The monitor always writes last, and has the least to say.
        working = {
            f"{job}_0_log.out" for launch in Launch.all(run) for job in (*launch.job_ids().values(), "local")
        }
        files = [file for file in written if file.name in working][-1:]
    for file in files:
        log.info("==> %s", file)
        with file.open("rb") as text:
            shutil.copyfileobj(text, sys.stdout.buffer)
    if now.outcome and now.outcome.cause:
        print(f"The run {now.outcome}")
    elif not files:
        log.info("No stage has started yet.")


def cancel(run: Run) -> None:
    launch = Launch.latest(run)
    if launch is None:
        raise RlxError(f"{run.path} has not been launched, so there is nothing to cancel.")
    if launch.closed.exists():
        log.info("%s has already %s", run.name, launch.outcome() or "ended")
        return
    ending.cancel(launch)
    log.info("%s: %s", run.name, launch.outcome())


def sync(run: Run) -> None:
    now = run_status.status(run)
    if now.launch is None:
        raise RlxError(f"{run.path} has not been launched, so there is nothing to track.")
    if now.outcome:
        # A run that was killed outright has had no one to record that.
        now.launch.decide(now.outcome)
    if problem := Tracker(now.launch).flush():
        raise RlxError(f"MLflow could not be updated: {problem}")
    print_tracking(now.launch)


def resume(run: Run, overrides: list[str]) -> None:
    from rlx.cli.sweep import carry_out
    from rlx.launchers.resume import resume_request

    (result,) = carry_out([resume_request(run, overrides)])
    if isinstance(result, RlxError):
        raise result
