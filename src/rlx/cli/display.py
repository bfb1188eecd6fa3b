"""What the launch command prints."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from rlx.config.secrets import hide
from rlx.estimates.sizes import model_sizes
from rlx.launchers.capacity import estimate
from rlx.launchers.preflight import Request
from rlx.launchers.sbatch import job_kinds, sbatch_flags
from rlx.launchers.start import Submission
from rlx.launchers.window import count_queueing
from rlx.plan import Unit, plan
from rlx.reporting.text import size, visible
from rlx.runs.launch import Launch
from rlx.runs.metrics import accuracies, dropped_note, reports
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
    print(*table_lines(headings, rows), sep="\n")


def table_lines(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Plain columns. Nothing is cut to fit a terminal, so names can be pasted and lines searched."""
    cells = [["" if cell is None else visible(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells]


def _queueing(launcher: str, pending: Sequence[Unit], window: int, budget: int) -> str:
    if launcher == "local":
        return "Runs on this machine, and never queues."
    if launcher == "allocation":
        return "Queues once, and again at each time limit."
    waits, jobs = count_queueing(pending, window, budget)
    return f"Queues {waits} times from start to end, as {jobs} jobs and array tasks in all."


def _estimates(request: Request) -> list[str]:
    sizes = model_sizes(request.cfg, request.pins.models)
    if not sizes:
        return ["Memory and disk: a launch estimates them, once it has fetched the model and knows its size."]
    needs = estimate(request.cfg, request.launcher, sizes)
    disk, memory = needs.disk, needs.memory.items()
    on_gpus = ", ".join(f"{kind} {size(need.gpu.most)}" for kind, need in memory if need.gpu.most)
    return [
        f"Disk: up to about {size(disk.checkpoints)} of checkpoints and {size(disk.samples)} of samples, "
        f"in {round(disk.inodes, -2):,.0f} files and folders.",
        "Memory on each node: up to about "
        + ", ".join(f"{kind} {size(need.host.most)}" for kind, need in memory).removeprefix("local ")
        + ".",
        *([f"Memory on each GPU: about {on_gpus.removeprefix('local ')}."] if on_gpus else []),
    ]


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
    for line in _estimates(request):
        print("  " + line)
    stages = list(dict.fromkeys(unit.stage for unit in pending))
    rows = [
        (stage.name, stage.epoch, stage.shards, ", ".join(map(str, stage.needs)))
        for stage in stages[:_SHOWN_STAGES]
    ]
    print_table(("stage", "epoch", "array", "after"), rows)
    if len(stages) > _SHOWN_STAGES:
        print(f"... and {len(stages) - _SHOWN_STAGES} more stages, to epoch {cfg.epochs}.")
    print("sbatch settings" + (", if it ran with launcher=slurm:" if request.launcher == "local" else ":"))
    for kind in job_kinds(cfg, request.launcher):
        resources = cfg.resources(kind)
        setup = (f"{'':<13}$ {line}" for line in resources.setup or [])
        print(f"  {kind:<10} {shlex.join(sbatch_flags(resources))}", *setup, sep="\n")
    print()


def print_result(launch: Launch) -> None:
    """The end of a completed run."""
    print(f"\n{launch.run.path} is complete.")
    rows, found = [], reports(launch.run, launch.graph)
    for variant, by_epoch in accuracies(found).items():
        first, last = by_epoch[min(by_epoch)], by_epoch[max(by_epoch)]
        rows.append((variant, f"{first:.1%}", f"{last:.1%}", f"{100 * (last - first):+.1f} points"))
    if rows:
        print_table(("accuracy", "before (epoch 0)", f"after (epoch {launch.cfg.epochs})", "change"), rows)
    latest = {key: value for report in found for key, value in report.values.items()}
    for variant, *_ in rows:
        if note := dropped_note(latest, variant):
            print(f"The score of {variant} {note}.")
    print(f"Model:  {quoted(launch.run.final)}")
    print(f"Curves: {command('report', launch.run.path)} --html report.html")
    print_tracking(launch)


def print_tracking(launch: Launch) -> None:
    print(*tracking_lines(launch), sep="\n")


def tracking_lines(launch: Launch) -> list[str]:
    runs_dir = launch.run.path.parent
    uri = store_uri(launch.cfg.tracking.uri, runs_dir)
    lines = [f"MLflow: {command('ui', runs_dir) if sqlite_file(uri) else hide(uri)}"]
    if problem := tracking_problem(launch.run):
        lines.append(f"MLflow is behind ({problem}). Catch it up with: {command('ui', launch.run.path)}")
    return lines
