"""The checks that the login node can make by itself."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rlx.config.schema import Config
from rlx.doctor.finding import Finding, Level, first_line
from rlx.estimates.sizes import model_sizes
from rlx.launchers import slurm
from rlx.launchers.capacity import Shortfall, Site, estimate, nearest_existing, review_disk, review_memory
from rlx.launchers.obstacles import obstacles
from rlx.launchers.sbatch import job_kinds, sbatch_flags
from rlx.launchers.start import SMALLEST_BUDGET
from rlx.reporting.text import size
from rlx.tracking.store import client_class, sqlite_file, store_uri


def check_room(cfg: Config, launcher: str) -> Iterator[Finding]:
    """Memory and disk. It also fills in the memory that each job asks for, as a launch does."""
    folder, sizes = nearest_existing(Path(cfg.runs_dir)), model_sizes(cfg, {})
    free = f"{size(shutil.disk_usage(folder).free)} free in {cfg.runs_dir}"
    if sizes is None:
        yield Finding("ok", "disk", f"{free}; the model's size is not known until it is fetched")
        return
    needs = estimate(cfg, launcher, sizes)
    on_disk = list(review_disk([(folder / ".new-run", needs.disk)]))
    yield from (_found("disk", each) for each in on_disk)
    if not on_disk:
        needed = size(needs.disk.checkpoints + needs.disk.samples)
        yield Finding(
            "ok", "disk", f"{free}, and one run needs up to about {needed} (quotas are not checked)"
        )
    yield from (_found("memory", each) for each in review_memory(cfg, launcher, needs, Site()))


def _found(subject: str, shortfall: Shortfall) -> Finding:
    level: Level = "failed" if shortfall.certain else "warning"
    return Finding(level, subject, f"the {shortfall.subject} {shortfall.text}", shortfall.remedy)


def check_tracker(cfg: Config) -> Finding:
    uri = store_uri(cfg.tracking.uri, Path(cfg.runs_dir))
    if file := sqlite_file(uri):
        return _check_sqlite(file)
    try:
        client_class()(uri).search_experiments(max_results=1)
    except Exception as error:
        # Each kind of store has errors of its own.
        remedy = "Check tracking.uri or MLFLOW_TRACKING_URI, and the credentials. Unset, a file is used."
        return Finding("failed", "tracker", f"the store {uri} does not answer: {first_line(error)}", remedy)
    return Finding("ok", "tracker", f"{uri} answers")


def _check_sqlite(file: Path) -> Finding:
    folder = next(each for each in file.parents if each.exists())
    if not (folder.is_dir() and all(os.access(each, os.W_OK) for each in (folder, file) if each.exists())):
        return Finding("failed", "tracker", f"{file} cannot be written", "Choose another tracking.uri.")
    if not file.exists():
        return Finding("ok", "tracker", f"{file} will be made at the first launch")
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=30)) as store:
            store.execute("SELECT count(*) FROM runs").fetchone()
    except sqlite3.Error as error:
        remedy = "If it is damaged, delete it: `rlx ui` rebuilds it from the runs."
        return Finding("failed", "tracker", f"{file} cannot be read: {error}", remedy)
    return Finding("ok", "tracker", f"{file} opens")


def check_slurm(cfg: Config, launcher: str) -> Iterator[Finding]:
    try:
        # Unlike other commands, it is not retried for minutes.
        if " is UP" not in (said := slurm.call("scontrol", "ping")):
            raise slurm.SlurmError(said)
        yield Finding("ok", "Slurm", f"{slurm.call('sbatch', '--version').strip()} answers")
        yield _list_partitions()
        yield _check_limits(cfg, launcher)
    except slurm.SlurmError as error:
        remedy = "Use a login node on which `sinfo` works, or launcher=local."
        yield Finding("failed", "Slurm", first_line(error), remedy)
        return
    for kind in job_kinds(cfg, launcher):
        yield _check_request(cfg, kind)


def _list_partitions() -> Finding:
    listed = slurm.call("sinfo", "--noheader", "--format=%P|%a|%D|%c|%m|%G|%l").splitlines()
    lines = [
        f"{name}: {nodes} nodes of {cpus} CPUs, {memory} MB, {gres.replace('(null)', 'no GPU')}; "
        f"time limit {limit}" + ("" if state == "up" else f"; {state}")
        for name, state, nodes, cpus, memory, gres, limit in (line.split("|") for line in listed)
    ]
    return Finding("ok", "partitions", "\n".join(lines))


def _check_limits(cfg: Config, launcher: str) -> Finding:
    limits = slurm.limits([cfg.resources(kind) for kind in job_kinds(cfg, launcher)])
    room = max(0, limits.room)
    text = f"arrays of up to {limits.array_size}, and room for {room} more of your jobs"
    if room < SMALLEST_BUDGET:
        remedy = f"A run needs {SMALLEST_BUDGET} places. Wait for some of your jobs to end."
        return Finding("failed", "limits", text, remedy)
    return Finding("ok", "limits", text)


def _check_request(cfg: Config, kind: str) -> Finding:
    resources = cfg.resources(kind)
    subject, asked = f"{kind} job", " ".join(sbatch_flags(resources))
    if not (found := obstacles(resources, f"launcher.{kind}")):
        return Finding("ok", subject, asked)
    level: Level = "failed" if any(each.certain for each in found) else "warning"
    reasons, remedies = zip(*((each.reason, each.remedy) for each in found), strict=True)
    return Finding(level, subject, "\n".join([asked, *reasons]), " ".join(dict.fromkeys(remedies)))
