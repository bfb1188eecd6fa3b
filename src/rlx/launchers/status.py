"""Where a run stands, from its directory and Slurm's queue."""

from dataclasses import dataclass
from itertools import groupby

from rlx.launchers.ending import is_active, jobs_of
from rlx.launchers.slurm import QueuedJob
from rlx.plan import Stage, Unit
from rlx.runs.directory import Run
from rlx.runs.launch import EVERYTHING, Launch, Outcome
from rlx.runs.owner import Owner
from rlx.tree import grouped

ENDED = ("completed", "failed", "cancelled")


@dataclass(frozen=True)
class StageStatus:
    stage: Stage
    state: str
    job_id: str | None
    # Shards that are published.
    done: int
    # Slurm's reason for a job that waits.
    reason: str | None = None


@dataclass(frozen=True)
class Status:
    state: str
    stages: list[StageStatus]
    launch: Launch | None
    outcome: Outcome | None


def status(run: Run) -> Status:
    launch = Launch.latest(run)
    if launch is None:
        if Owner(**run.record["creator"]).alive() is False:
            return Status(
                "cancelled", [], None, Outcome("cancelled", "its sweep stopped before launching it")
            )
        return Status("pending", [], None, None)
    # In this order, so that whatever ends meanwhile is seen as ended and never as vanished.
    jobs = jobs_of(launch)
    active = is_active(launch, jobs)
    outcome = launch.outcome()
    pending = launch.pending()
    if not active and outcome is None:
        outcome = _vanished(launch, pending)

    left = {stage: list(units) for stage, units in groupby(pending, key=lambda unit: unit.stage)}
    earlier = [each for each in Launch.all(run)[:-1] if not each.inherited]
    ids = {path: job for each in earlier for path, job in each.job_ids().items()}
    # An earlier launch's job matters only if it did the work.
    ids = {path: job for path, job in ids.items() if path != EVERYTHING and (run.path / path).exists()}
    ids |= {} if launch.inherited else launch.job_ids()
    queued = {job.id: job for job in jobs}
    in_hand = _in_hand(launch, list(left))
    stages = []
    for stage in launch.graph.stages:
        job_ids = [job for unit in stage.units if (job := ids.get(unit.path) or ids.get(EVERYTHING))]
        mine = [queued[job] for job in job_ids if job in queued]
        if stage not in left:
            state = "completed"
        elif outcome:
            state = "failed" if (outcome.stage, outcome.epoch) == (stage.name, stage.epoch) else "cancelled"
        else:
            state = "running" if _is_running(launch, stage in in_hand, mine) else "pending"
        job_id = job_ids[-1].partition("_")[0] if job_ids else None
        done = len(stage.units) - len(left.get(stage, ()))
        stages.append(
            StageStatus(stage, state, job_id, done, mine[0].reason if mine and state == "pending" else None)
        )

    if outcome and not active:
        return Status(outcome.state, stages, launch, outcome)
    started = outcome or any(item.state != "pending" or item.done for item in stages)
    return Status("running" if started else "pending", stages, launch, outcome)


def _in_hand(launch: Launch, left: list[Stage]) -> list[Stage]:
    """What resident ranks are working on: each lane's next stage, unless it waits for the other lane."""
    lanes = grouped(left, lambda stage: bool(launch.record.get("lanes") and stage.shards))
    return [first for first, *_ in lanes.values() if set(first.needs).isdisjoint(left)]


def _is_running(launch: Launch, is_next: bool, jobs: list[QueuedJob]) -> bool:
    started = launch.launcher == "local" or any(job.state in ("RUNNING", "COMPLETING") for job in jobs)
    return started and (is_next or launch.launcher == "slurm")


def _vanished(launch: Launch, pending: list[Unit]) -> Outcome:
    if launch.inherited and launch.run.copied_from:
        return Outcome("cancelled", f"it was copied from {launch.run.copied_from['path']} before that ended")
    first = pending[0] if pending else None
    if launch.launcher == "local":
        cause, job_id = "The process that ran it was killed.", None
    else:
        cause = (
            "Its jobs have left the queue without recording an end: they were cancelled, or could not write."
        )
        ids = launch.job_ids()
        job_id = ids.get(first.path if first else "") or ids.get(EVERYTHING)
    return Outcome.failure(cause, first.stage if first else None, launch.log(job_id))
