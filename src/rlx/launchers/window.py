"""Queues the next few epochs of a run, chained by dependencies, and a monitor to follow them."""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby
from pkgutil import resolve_name

from rlx.launchers import sbatch, slurm
from rlx.launchers.job import run_job
from rlx.plan import Stage, Unit
from rlx.runs.launch import EVERYTHING, Launch
from rlx.runs.publish import write_json
from rlx.runs.stopping import certain

log = logging.getLogger(__name__)

# By name, because that job comes back to this module.
_MONITOR = "rlx.launchers.monitor:run_monitor"
# A run with fewer places in the queue needs them all for its work.
_PLACES_FOR_SPARE = 8


def next_window(waiting: Sequence[Unit], epochs: int, room: int) -> list[Unit]:
    """The first of the waiting units: those of `epochs` epochs, as far as there is room in the queue.

    With staleness, the later epochs' sampling that lies between them comes too.
    """
    fitting = list(waiting[: max(0, room)])
    end = max(1, min((unit.stage.epoch for unit in fitting), default=0)) + epochs
    while fitting and fitting[-1].stage.epoch >= end:
        fitting.pop()
    return fitting


def room(budget: int) -> int:
    """A run's share of the queue also holds the monitor that submits, the next one, and a spare."""
    return budget - 2 - (budget >= _PLACES_FOR_SPARE)


def extend(
    launch: Launch, pending: Sequence[Unit], queued: Mapping[str, str], spares: Sequence[str] = ()
) -> dict[str, str]:
    """Submit what fits beside the jobs in `queued`. Returns the new jobs' ids, by label.

    `spares` are the jobs that stand by for the monitor that calls this.
    """
    jobs, submitted = dict(queued), {}
    pending = certain(pending, launch.cfg)
    waiting = [unit for unit in pending if unit.path not in queued] if queued else pending
    critical: list[str] = []
    if launch.launcher == "allocation":
        if not queued:
            ids = sbatch.submit(launch, "allocation", "allocation", "", run_job, [EVERYTHING])
            jobs[EVERYTHING] = submitted["allocation"] = ids[0]
    else:
        units = next_window(
            waiting, launch.cfg.launcher.window, room(launch.record["queue_budget"]) - len(queued)
        )
        for label, array in _arrays(units, launch.record["array_size"]):
            stage = array[0].stage
            parents = [jobs[source.path] for unit in array for source in unit.inputs if source.path in jobs]
            paths = [unit.path for unit in array]
            ids = sbatch.submit(launch, label, stage.job, _after("afterok", parents), run_job, paths)
            jobs |= zip(paths, ids, strict=True)
            submitted[label] = ids[0].partition("_")[0]
            if len(units) < len(waiting) and not stage.evaluates:
                critical += ids

    number = len(launch.windows()) + 1
    write_json(launch.window_file(number), jobs)
    # While there is more to submit, training does not wait for evaluations.
    dependency = _after("afterany", critical or list(jobs.values()))
    label, monitor = monitor_label(number), resolve_name(_MONITOR)
    (submitted["monitor"],) = sbatch.submit(launch, label, "monitor", dependency, monitor, [number])
    try:
        # Only a monitor has spares, and it runs on the run's own cluster.
        slurm.cancel(spares)
        if launch.record["queue_budget"] >= _PLACES_FOR_SPARE:
            # It runs only if the monitor is cancelled, pre-empted or killed, and then does the same work.
            after = ",".join(filter(None, [dependency, f"afternotok:{submitted['monitor']}"]))
            sbatch.submit(launch, f"{label}-spare", "monitor", after, monitor, [number])
    except slurm.SlurmError as error:
        log.warning("Nothing will stand in for the next monitor if it is cancelled. %s", error)
    return submitted


def monitor_label(number: int) -> str:
    return f"monitor-{number}"


def window_of(job: slurm.QueuedJob) -> int | None:
    """The window that a monitor or its spare follows. None for any other job."""
    kind, _, rest = job.name.partition(":")[0].partition("-")
    return int(rest.partition("-")[0]) if kind == "monitor" else None


def _arrays(units: Sequence[Unit], size: int) -> list[tuple[str, list[Unit]]]:
    arrays = []
    for stage, group in groupby(units, key=lambda unit: unit.stage):
        shards = list(group)
        label = stage.name if stage.name == "prepare" else f"{stage.name}-{stage.epoch}"
        for start in range(0, len(shards), size):
            whole = len(shards) == (stage.shards or 1) <= size
            arrays.append(
                (label if whole else f"{label}.{shards[start].shard}", shards[start : start + size])
            )
    return arrays


def _after(condition: str, job_ids: Sequence[str]) -> str:
    arrays = dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids)
    return ":".join([condition, *arrays]) if arrays else ""


def count_queueing(pending: Sequence[Unit], epochs: int, budget: int) -> tuple[int, int]:
    """How many times a run waits in the queue from start to end, and how many jobs and tasks it takes."""
    waits = windows = done = 0
    while done < len(pending):
        units = next_window(pending[done : done + room(budget)], epochs, room(budget))
        done += len(units)
        windows += 1
        depth: dict[Stage, int] = {}
        for stage, _ in groupby(unit.stage for unit in units):
            depth[stage] = 1 + max((depth.get(need, 0) for need in stage.needs), default=0)
        critical = [level for stage, level in depth.items() if done < len(pending) and not stage.evaluates]
        waits += max(critical or depth.values()) + 1
    return waits, len(pending) + windows
