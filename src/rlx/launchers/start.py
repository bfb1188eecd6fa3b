"""Turns checked requests into run directories, launches and Slurm jobs."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from rlx.config.schema import Config
from rlx.config.secrets import HIDDEN
from rlx.errors import RlxError
from rlx.launchers import slurm
from rlx.launchers.ending import clear_queue, complete, decide
from rlx.launchers.fit import sampling_lane
from rlx.launchers.preflight import Request
from rlx.launchers.sbatch import environment, job_kinds
from rlx.launchers.window import extend
from rlx.plan import Unit
from rlx.runs.checkpoints import rewind
from rlx.runs.code import describe_code
from rlx.runs.directory import Run
from rlx.runs.launch import Launch, Outcome
from rlx.runs.mending import mend_reward
from rlx.runs.models import keep_models
from rlx.runs.publish import AlreadyPublished
from rlx.runs.stopping import stop_if_stalled
from rlx.tracking.store import create_store, store_uri
from rlx.tracking.tracker import Tracker

log = logging.getLogger(__name__)

# A job, the monitor that follows it, and the monitor that submits both.
SMALLEST_BUDGET = 3


@dataclass(frozen=True)
class Submission:
    launch: Launch
    # Job ids by label.
    jobs: dict[str, str]
    # The work that was left when it was submitted.
    pending: list[Unit]


def launch_environment(cfg: Config) -> AbstractContextManager[None]:
    """For downloads, and for jobs to inherit: it is how the secrets that saved settings hide reach them."""
    values = cfg.launcher.env | ({"MLFLOW_TRACKING_URI": cfg.tracking.uri} if cfg.tracking.uri else {})
    return environment({name: value for name, value in values.items() if HIDDEN not in value})


def create_runs(requests: Sequence[Request], sweep: str) -> None:
    # Fixes the code now, for the runs of a local sweep that start hours later.
    describe_code()
    for request in requests:
        uri = store_uri(request.cfg.tracking.uri, request.run.path.parent)
        try:
            create_store(uri)
            if not request.run.exists():
                assert request.tasks
                Run.create(request.run.path, request.cfg, request.pins, request.tasks, sweep, request.label)
            elif not request.finished:
                _follow_moved_files(request)
                if not request.last:
                    request.run.adopt()
            if not request.finished:
                keep_models(request.run)
        except AlreadyPublished as error:
            raise RlxError(
                f"{request.run.path} is already active: another command has just made it."
            ) from error
        except OSError as error:
            raise RlxError(
                f"Cannot write {error.filename}: {error.strerror}. Check runs_dir and tracking.uri."
            ) from error


def _follow_moved_files(request: Request) -> None:
    """The contents are the same, or it would be another run. A hub model stays at its first commit."""
    old, new = request.run.pins, request.pins
    models = {key: (new if key in old.digests else old).models[key] for key in old.models}
    pins = replace(
        old,
        models=models,
        # What a reward imports is no part of the identity, so it may have been edited since.
        reward_sources=new.reward_sources | old.reward_sources,
        plugin_sources=old.plugin_sources | new.plugin_sources,
    )
    if pins != old:
        request.run.repin(pins)


def begin(request: Request, **details: Any) -> Launch:
    """Claim the run, and put its directory in a state to continue from."""
    if request.last and slurm.available():
        clear_queue(request.last)
    details["lanes"] = sampling_lane(request.cfg, request.launcher) > 0
    launch = Launch.claim(request.run, request.last, request.cfg, launcher=request.launcher, **details)
    if request.last:
        stop_if_stalled(request.run, launch.cfg, launch.graph)
        before, now = (each.record["code"]["digest"] for each in (request.last, launch))
        if before != now:
            log.info("%s continues with changed code (%s, before %s).", request.run.name, now, before)
        if launch.pending():
            rewind(request.run, launch.graph)
    if request.mends_reward:
        mend_reward(request.run, launch.graph, request.pins)
    return launch


def queue_budget(requests: Sequence[Request], site_limit: int | None = None) -> int:
    """Each run's share of the queue."""
    allowed = min(request.cfg.launcher.max_queued for request in requests)
    limited_by = f"launcher.max_queued={allowed}"
    if site_limit is not None and site_limit < allowed:
        allowed, limited_by = (
            site_limit,
            f"this site's limits, which leave room for {max(0, site_limit)} more jobs",
        )
    if allowed // len(requests) < SMALLEST_BUDGET:
        raise RlxError(
            f"{len(requests)} runs need {SMALLEST_BUDGET} places in the queue each, "
            f"which is more than fits in {limited_by}. Launch fewer at once."
        )
    return allowed // len(requests)


def slurm_details(requests: Sequence[Request]) -> dict[str, int]:
    if not requests:
        return {}
    asked = [each.cfg.resources(kind) for each in requests for kind in job_kinds(each.cfg, each.launcher)]
    limits = slurm.limits(asked)
    budget = queue_budget(requests, limits.room)
    return {"queue_budget": budget, "array_size": limits.array_size}


def submit_all(requests: Sequence[Request], details: dict[str, int]) -> list[Submission]:
    """Submit every run or, if Slurm refuses one job, none."""
    launches: list[Launch] = []
    submissions = []
    try:
        for request in requests:
            with launch_environment(request.cfg):
                launches.append(launch := begin(request, **details))
                pending = launch.pending()
                jobs = extend(launch, pending, {}) if pending else {}
                launch.submitted.touch()
                if not jobs:
                    complete(launch)
            submissions.append(Submission(launch, jobs, pending))
    except BaseException as error:
        _withdraw(launches, error)
        raise
    return submissions


def _withdraw(launches: Sequence[Launch], error: BaseException) -> None:
    cause = str(error) if isinstance(error, RlxError) else type(error).__name__
    # First, so that a job which cannot be cancelled leaves as soon as it starts.
    for launch in launches:
        decide(launch, Outcome("cancelled", f"the submission was withdrawn. {cause}"))
    for launch in launches:
        clear_queue(launch)
        if (launch.run.path / "tracking.json").exists():
            Tracker(launch).flush()
        launch.closed.touch()
