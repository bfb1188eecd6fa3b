"""The checks that the login node can make by itself."""

import math
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rlx.config.launcher import Resources
from rlx.config.schema import Config
from rlx.doctor.finding import Finding, Level, first_line
from rlx.launchers import slurm
from rlx.launchers.sbatch import job_kinds, outside_any_job, sbatch_flags
from rlx.launchers.start import SMALLEST_BUDGET
from rlx.reporting.disk import estimate_disk
from rlx.reporting.text import size
from rlx.tracking.store import client_class, sqlite_file, store_uri

# What to change, by words in Slurm's refusal. {key} is the start of the job's own settings.
_REMEDIES = {
    "account": "Set launcher.account and launcher.partition to a pair that you may use: see `sshare -U`.",
    "qos": "Choose another {key}.qos, or ask for less than its limits: see `sacctmgr show qos`.",
    "partition": "Set {key}.partition to one of the partitions above.",
    "time limit": "Lower {key}.timeout_min to the partition's limit. Jobs save their progress and go on.",
    "feature": "Change {key}.constraint to a feature that `sinfo -o %f` lists.",
}
_TOO_LARGE = (
    "Compare these with the partitions above, and change {key}.partition, .nodes, .gpus_per_node, "
    ".cpus_per_task or .mem_gb."
)


def nearest_folder(cfg: Config) -> Path:
    """`runs_dir`, or the nearest path above it that exists."""
    path = Path(cfg.runs_dir)
    return next(each for each in (path, *path.parents) if each.exists())


def check_disk(cfg: Config) -> Finding:
    free, needed = shutil.disk_usage(nearest_folder(cfg)).free, estimate_disk(cfg)
    text = f"{size(free)} free in {cfg.runs_dir}"
    if needed is None:
        return Finding("ok", "disk", f"{text}; the model's size is not known until it is fetched")
    text += f", and one run needs up to about {size(needed.peak)}"
    if needed.peak > free:
        remedy = "Choose a larger runs_dir, keep fewer checkpoints (checkpoint.keep), or use trainer.lora."
        return Finding("failed", "disk", text, remedy)
    return Finding("ok", "disk", f"{text} (quotas are not checked)")


def check_tracker(cfg: Config) -> Finding:
    uri = store_uri(cfg.tracking.uri, Path(cfg.runs_dir))
    if file := sqlite_file(uri):
        return _check_sqlite(file)
    try:
        client_class()(uri).search_experiments(max_results=1)
    except Exception as error:
        # Each kind of store has errors of its own.
        remedy = "Check tracking.uri or MLFLOW_TRACKING_URI, and the credentials. Unset, a file is used."
        return Finding("failed", "tracker", f"{uri} does not answer: {first_line(error)}", remedy)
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
        yield _check_limits()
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


def _check_limits() -> Finding:
    limits = slurm.limits()
    room = max(0, limits.queued - len(slurm.queue()))
    text = f"arrays of up to {limits.array_size}, and room for {room} more of your jobs"
    if room < SMALLEST_BUDGET:
        remedy = f"A run needs {SMALLEST_BUDGET} places. Wait for some of your jobs to end."
        return Finding("failed", "limits", text, remedy)
    return Finding("ok", "limits", text)


def _check_request(cfg: Config, kind: str) -> Finding:
    """Slurm itself judges the request, with the site's accounts, QOS and submission filters."""
    flags = sbatch_flags(cfg.resources(kind))
    subject, asked = f"{kind} job", " ".join(flags)
    try:
        with outside_any_job():
            slurm.call("sbatch", "--test-only", *flags, "--wrap=true")
    except slurm.SlurmError as error:
        reason = "; ".join(
            line.rpartition("error: ")[2].removeprefix("sbatch failed: ") for line in str(error).splitlines()
        )
        remedy = next((each for words, each in _REMEDIES.items() if words in reason.lower()), _TOO_LARGE)
        return Finding("failed", subject, f"{asked}\n{reason}", remedy.format(key=f"launcher.{kind}"))
    resources = cfg.resources(kind)
    if obstacles := _obstacles(resources):
        setting, reason = obstacles[0]
        # Some QOS lift a partition's limits.
        level: Level = "warning" if resources.qos else "failed"
        remedy = f"Change launcher.{kind}.{setting}, or the job may wait in the queue for ever."
        return Finding(level, subject, f"{asked}\n{reason}", remedy)
    return Finding("ok", subject, asked)


def _obstacles(resources: Resources) -> list[tuple[str, str]]:
    """Slurm accepts a job beyond its partition's limits, and never starts it. One that fits is enough."""
    lines = slurm.call("scontrol", "--oneliner", "show", "partitions").splitlines()
    found = []
    for partition in (dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines if "PartitionName=" in line):
        name, limit, nodes = (partition[key] for key in ("PartitionName", "MaxTime", "MaxNodes"))
        if name in resources.partition.split(",") if resources.partition else partition["Default"] == "YES":
            if partition["State"] != "UP":
                found.append(("partition", f"the partition {name} is {partition['State']}"))
            elif 60 * (resources.timeout_min or 0) > (slurm.seconds(limit) or math.inf):
                found.append(("timeout_min", f"the partition {name} has a time limit of {limit}"))
            elif nodes.isdigit() and (resources.nodes or 1) > int(nodes):
                found.append(("nodes", f"the partition {name} allows a job {nodes} node(s)"))
            else:
                return []
    return found
