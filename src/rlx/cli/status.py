"""`rlx status`: one run's stages, or a line for each of many runs; once, or until they end."""

import json as json_module
import logging
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rlx.cli.display import command, next_steps, table_lines, tracking_lines
from rlx.cli.finding import find_runs
from rlx.cli.progress import describe
from rlx.cli.track import view_lines
from rlx.errors import RlxError
from rlx.launchers.slurm import SlurmError
from rlx.launchers.status import ENDED, StageStatus, Status
from rlx.launchers.status import status as status_of
from rlx.plan import Stage
from rlx.reporting.pace import expected_finish
from rlx.reporting.progress import progress
from rlx.reporting.text import duration, visible
from rlx.reporting.trouble import remarks
from rlx.runs.directory import Run
from rlx.runs.launch import Outcome
from rlx.runs.metrics import dropped_note, report

log = logging.getLogger(__name__)

# Stages to show, around where the run is.
_SHOWN = 12
_BAR = 30
_NOTE_WIDTH = 100
_LOCAL_POLL_S, _SLURM_POLL_S = 2, 10

Statuses = dict[Run, Status]


def status(runs: list[str], watch: bool, json: bool) -> None:
    found = find_runs(runs)
    alone = len(runs) == 1 and Run(Path(runs[0]).expanduser()).exists()
    read = status_of if alone else _listed_status
    statuses = {run: read(run) for run in found}

    def view(now: Statuses) -> str:
        if json:
            listed = [{"run": str(run.path)} | _record(each) for run, each in now.items()]
            return json_module.dumps(_record(*now.values()) if alone else listed)
        return visible("\n".join(_details(found[0], now[found[0]]) if alone else _listing(now)))

    if not watch:
        print(view(statuses))
        return
    # Old failures in a folder are no news.
    followed = [run for run in found if alone or statuses[run].state not in ENDED]
    live = sys.stdout.isatty() and not json
    with _redrawing(view) if live else _logging_changes(view, json) as show:
        _follow(statuses, read, show)
    if not json:
        print(view(statuses))
    if unfinished := [run for run in followed if statuses[run].state != "completed"]:
        raise RlxError(", ".join(run.name for run in unfinished) + " did not complete.")


def _listed_status(run: Run) -> Status:
    """One damaged run is no reason to hide the others."""
    try:
        return status_of(run)
    except SlurmError:
        raise
    except (RlxError, OSError) as error:
        log.warning("%s cannot be read: %s", run.name, error)
        return Status("failed", [], None, Outcome("failed", f"it cannot be read. {error}"))


def _follow(statuses: Statuses, read: Callable[[Run], Status], show: Callable[[Statuses], None]) -> None:
    show(statuses)
    while active := {run: now for run, now in statuses.items() if now.state not in ENDED}:
        queued = sum(bool(now.launch and now.launch.launcher != "local") for now in active.values())
        time.sleep(max(_SLURM_POLL_S, queued) if queued else _LOCAL_POLL_S)
        try:
            statuses |= {run: read(run) for run in active}
        except SlurmError as error:
            log.warning("Still watching. %s", error)
        show(statuses)


@contextmanager
def _redrawing(view: Callable[[Statuses], str]) -> Iterator[Callable[[Statuses], None]]:
    with Live(console=Console(), auto_refresh=False, transient=True) as screen:
        yield lambda now: screen.update(Text(view(now), no_wrap=True, overflow="ellipsis"), refresh=True)


@contextmanager
def _logging_changes(view: Callable[[Statuses], str], json: bool) -> Iterator[Callable[[Statuses], None]]:
    """For a pipe: a line whenever something has changed."""
    seen: Statuses = {}

    def show(statuses: Statuses) -> None:
        changed = {run: now for run, now in statuses.items() if seen.get(run) != now}
        seen.update(changed)
        if json and changed:
            print(view(statuses), flush=True)
        for run, now in () if json else changed.items():
            print(visible(f"{time.strftime('%H:%M:%S')} {run.name}: {_headline(now)}"), flush=True)

    yield show


def _record(now: Status) -> dict[str, Any]:
    stages = [
        {"name": item.stage.name, "epoch": item.stage.epoch, "state": item.state, "job_id": item.job_id}
        for item in now.stages
    ]
    cause = {"cause": str(now.outcome)} if now.outcome and now.outcome.cause else {}
    return {"state": now.state, "stages": stages} | cause


def _details(run: Run, now: Status) -> Iterator[str]:
    yield f"{run.name}: {_headline(now)}"
    if not now.launch:
        return
    done = [item.state == "completed" for item in now.stages]
    filled = _BAR * sum(done) // len(done)
    yield f"[{'#' * filled:.<{_BAR}}] {sum(done)} of {len(done)} stages, {_epochs(now)} epochs\n"
    here = len(done) if all(done) else done.index(False)
    first = max(0, min(here - _SHOWN // 3, len(done) - _SHOWN))
    inside = _progress(now)
    rows = [(*_stage_row(item), inside.get(item.stage)) for item in now.stages[first : first + _SHOWN]]
    yield from table_lines(("stage", "epoch", "state", "shards", "job", "progress" if inside else ""), rows)
    yield "(--json lists every stage)\n" if len(rows) < len(done) else ""
    latest = {item.stage.name: item.stage for item in now.stages if item.state == "completed"}
    for found in filter(None, (report(run, stage) for stage in latest.values())):
        yield describe(found, now.launch.cfg.epochs)
    for remark in remarks(now.launch):
        yield textwrap.fill(f"Note: {remark.explanation}", _NOTE_WIDTH, subsequent_indent=" " * 6)
    if run.reward_note:
        yield run.reward_note
    yield from tracking_lines(now.launch)
    yield from view_lines(now.launch, now.launch.cfg.tracking)
    if now.state in ("failed", "cancelled"):
        yield next_steps(run.path)


def _progress(now: Status) -> dict[Stage, str]:
    running = {item.stage for item in now.stages if item.state == "running"}
    found = progress(now.launch) if now.launch and running else {}
    return {stage: text for stage, text in found.items() if stage in running}


def _stage_row(item: StageStatus) -> tuple[Any, ...]:
    state = f"{item.state} ({item.reason})" if item.reason not in (None, "None") else item.state
    shards = f"{item.done}/{item.stage.shards}" if item.stage.shards else None
    return item.stage.name, item.stage.epoch, state, shards, item.job_id


def _listing(statuses: Statuses) -> Iterator[str]:
    rows = [
        (
            *(run.name, now.state, _epochs(now), _score(now), _doing(now), _finish(now)),
            *(run.record.get("label"), _signs(now)),
        )
        for run, now in statuses.items()
    ]
    headings = ("run", "state", "epochs", "score", "stage", "expected", "swept", "trouble")
    used = [place for place in range(len(headings)) if any(row[place] for row in rows)]
    yield from table_lines([headings[at] for at in used], [[row[at] for at in used] for row in rows])
    if failed := [run for run, now in statuses.items() if now.state == "failed"]:
        yield f"For the cause of a failure: {command('status', failed[-1].path)}"
    elif troubled := [run for run, row in zip(statuses, rows, strict=True) if row[-1]]:
        yield f"For the settings to look at: {command('status', troubled[-1].path)}"


def _signs(now: Status) -> str:
    return ", ".join(remark.sign for remark in remarks(now.launch)) if now.launch else ""


def _headline(now: Status) -> str:
    if now.outcome:
        return str(now.outcome) + ("" if now.state in ENDED else " (winding up)")
    finish = _finish(now)
    return "; ".join(filter(None, (now.state, _doing(now), finish and f"expected to finish {finish}")))


def _epochs(now: Status) -> str:
    return f"{max(now.launch.run.trained(), default=0)}/{now.launch.cfg.epochs}" if now.launch else ""


def _score(now: Status) -> str:
    """The latest evaluation's, in its first variant."""
    for item in reversed(now.stages):
        if now.launch and item.stage.scores and (found := report(now.launch.run, item.stage)):
            label = now.launch.cfg.variants()[0]
            note = dropped_note(found.values, label)
            return f"{found.values[f'eval/{label}/accuracy']:.1%}" + (note and f" ({note})")
    return ""


def _doing(now: Status) -> str:
    if busy := [str(item.stage) for item in now.stages if item.state in ("running", "failed")]:
        return ", ".join(busy)
    waiting = next((item for item in now.stages if item.reason), None)
    why = "" if not waiting or waiting.reason == "None" else f" ({waiting.reason})"
    return f"{waiting.stage} is queued{why}" if waiting else ""


def _finish(now: Status) -> str:
    if now.outcome or not now.launch or (finish := expected_finish(now.launch)) is None:
        return ""
    if (left := finish - time.time()) <= 0:
        return "any moment" if left > -60 else f"late, by {duration(-left)} so far"
    clock = time.strftime("%H:%M" if left < 12 * 3600 else "%a %d %b %H:%M", time.localtime(finish))
    return f"in {duration(left)}, at {clock}"
