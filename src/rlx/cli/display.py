"""What the launch command prints."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from rlx.config.launcher import JOB_KINDS
from rlx.config.secrets import hide
from rlx.launchers.preflight import Request
from rlx.launchers.sbatch import sbatch_settings
from rlx.launchers.start import Submission
from rlx.launchers.window import count_queueing
from rlx.plan import Unit, plan
from rlx.runs.launch import Launch
from rlx.runs.metrics import accuracies, reports
from rlx.tracking.store import sqlite_file, store_uri
from rlx.tracking.tracker import tracking_problem

_SHOWN_STAGES = 24


def quoted(path: Path) -> str:
    """A path to paste into a command here."""
    here = Path.cwd()
    return shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))


def program(name: str) -> str:
    """A command of this environment, which need not be activated."""
    beside = Path(sys.executable).with_name(name)
    return quoted(beside) if beside.exists() and shutil.which(name) != str(beside) else name


def command(name: str, run: Path) -> str:
    return f"{program('rlx')} {name} {quoted(run)}"


def next_steps(run: Path) -> str:
    return f"See:      {command('logs', run)}\nContinue: {command('resume', run)}"


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD if sys.stdout.isatty() else None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def _queueing(launcher: str, pending: Sequence[Unit], window: int, budget: int) -> str:
    if launcher == "local":
        return "Runs on this machine, and never queues."
    if launcher == "allocation":
        return "Queues once, and again at each time limit."
    waits, jobs = count_queueing(pending, window, budget)
    return f"Queues {waits} times from start to end, as {jobs} jobs and array tasks in all."


def print_submission(submission: Submission) -> None:
    launch = submission.launch
    print(launch.run.path)
    if submission.jobs:
        print("  Jobs: " + ", ".join(f"{label} {job}" for label, job in submission.jobs.items()))
        budget = launch.record["queue_budget"]
        print("  " + _queueing(launch.launcher, submission.pending, launch.cfg.launcher.window, budget))


def print_dry_run(request: Request, budget: int) -> None:
    cfg, graph = request.cfg, plan(request.cfg)
    pending = [] if request.finished else request.run.pending(graph)
    print(f"{request.run.path} (launcher={request.launcher}; dry run, nothing is submitted)")
    print("  " + _queueing(request.launcher, pending, cfg.launcher.window, budget))
    stages = list(dict.fromkeys(unit.stage for unit in pending))
    rows = [
        (stage.name, stage.epoch, stage.shards, ", ".join(map(str, stage.needs)))
        for stage in stages[:_SHOWN_STAGES]
    ]
    print_table(("stage", "epoch", "array", "after"), rows)
    if len(stages) > _SHOWN_STAGES:
        print(f"... and {len(stages) - _SHOWN_STAGES} more stages, to epoch {cfg.epochs}.")
    used = {stage.job for stage in graph.stages}
    kinds = (
        ["allocation"] if request.launcher == "allocation" else [kind for kind in JOB_KINDS if kind in used]
    )
    print("sbatch settings" + (", if it ran with launcher=slurm:" if request.launcher == "local" else ":"))
    for kind in (*kinds, "monitor"):
        settings = sbatch_settings(cfg.resources(kind))
        setup = settings.pop("setup", [])
        settings |= settings.pop("additional_parameters", {})
        settings["signal"] = f"USR2@{lead}" if (lead := settings.pop("signal_delay_s")) else None
        flags = [
            f"--{name.replace('_', '-')}={shlex.quote(str(value))}"
            for name, value in settings.items()
            if value
        ]
        print(f"  {kind:<10} {' '.join(flags)}", *(f"{'':<13}$ {line}" for line in setup), sep="\n")
    print()


def print_result(launch: Launch) -> None:
    """The end of a completed run."""
    print(f"\n{launch.run.path} is complete.")
    rows = []
    for variant, by_epoch in accuracies(reports(launch.run, launch.graph)).items():
        first, last = by_epoch[min(by_epoch)], by_epoch[max(by_epoch)]
        rows.append((variant, f"{first:.1%}", f"{last:.1%}", f"{100 * (last - first):+.1f} points"))
    if rows:
        print_table(("accuracy", "before (epoch 0)", f"after (epoch {launch.cfg.epochs})", "change"), rows)
    print(f"Model:  {quoted(launch.run.final)}")
    print_tracking(launch)


def print_tracking(launch: Launch) -> None:
    uri = store_uri(launch.cfg.tracking.uri, launch.run.path.parent)
    if sqlite_file(uri):
        print(f"MLflow: {program('mlflow')} ui --backend-store-uri {shlex.quote(uri)}")
    else:
        print(f"MLflow: {hide(uri)}")
    if problem := tracking_problem(launch.run):
        print(f"MLflow is behind ({problem}). Catch it up with: {command('sync', launch.run.path)}")
