"""From composed settings to running runs. A single run is a sweep of one."""

import logging
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from omegaconf import DictConfig

from rlx.cli.display import (
    command,
    next_steps,
    print_dry_run,
    print_result,
    print_submission,
    print_tracking,
    quoted,
)
from rlx.cli.progress import RunProgress, progress_bars
from rlx.cli.track import view_lines
from rlx.cli.waiting import wait
from rlx.config.compose import settings_of
from rlx.config.site import restore_secrets
from rlx.errors import RlxError
from rlx.launchers.capacity import check_capacity
from rlx.launchers.local import run_here
from rlx.launchers.preflight import Preflight, Request, check_settings, refuse_shared_directories
from rlx.launchers.start import (
    begin,
    create_runs,
    launch_environment,
    queue_budget,
    slurm_details,
    submit_all,
)
from rlx.runs.evaluations import owning_launch
from rlx.runs.launch import Launch, Outcome
from rlx.runs.metrics import scores
from rlx.runs.origin import evaluated_run
from rlx.serving.judge import try_judge
from rlx.tracking.tracker import Tracker
from rlx.tracking.views import update_views

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NotFinished:
    """What Hydra gets for a run that was only planned or submitted: no score, and no sign of success."""

    path: Path


# The last evaluation's accuracy (None without one), or why there is none.
Result = float | None | NotFinished | RlxError


def launch_sweep(
    trees: Iterable[DictConfig], labels: Sequence[str], needs_scores: bool = False
) -> list[Result]:
    configs, requests = [], []
    # Settings first: a typo in the last run should not wait for the first one's download.
    for tree, label in zip(trees, labels, strict=True):
        with naming(label):
            configs.append(cfg := settings_of(tree))
            restore_secrets(cfg)
            check_settings(cfg)
    with tempfile.TemporaryDirectory(prefix="rlx-") as scratch:
        preflight = Preflight(Path(scratch))
        for cfg, label in zip(configs, labels, strict=True):
            with naming(label), launch_environment(cfg):
                requests.append(replace(preflight.request(cfg), label="" if cfg.name else label))
        refuse_shared_directories(requests, labels)
        if needs_scores and any(item.launcher != "local" and not item.cfg.launcher.wait for item in requests):
            raise RlxError("This sweeper needs each run's score. Add launcher.wait=true.")
        return carry_out(requests)


@contextmanager
def naming(label: str) -> Iterator[None]:
    try:
        yield
    except RlxError as error:
        if not label:
            raise
        raise RlxError(f"In the run [{label}]: {error}\nNothing was submitted.") from error


def carry_out(requests: Sequence[Request]) -> list[Result]:
    for request in requests:
        if request.cfg.trains and request.run.exists() and evaluated_run(request.run):
            raise RlxError(f"{request.run.path} is an evaluation, which trains nothing. Use `rlx fork`.")
    check_capacity(list(map(_with_own_models, requests)))
    results: dict[Path, Result] = {request.run.path: NotFinished(request.run.path) for request in requests}
    real = [request for request in requests if not request.cfg.launcher.dry_run]
    queued = [request for request in real if request.launcher != "local" and not request.finished]
    details = slurm_details(queued)
    for request in {repr(each.cfg.judge): each for each in real if _will_judge(each)}.values():
        with launch_environment(request.cfg):
            try_judge(request.cfg.judge)
    for request in requests:
        if request.cfg.launcher.dry_run:
            print_dry_run(_with_own_models(request), queue_budget(requests))

    create_runs(real, _sweep_name())
    submissions = submit_all(queued, details)
    for submission in submissions:
        print_submission(submission)
    if submissions and not all(request.cfg.launcher.wait for request in queued):
        paths = [request.run.path for request in queued]
        first, *more = dict.fromkeys(path.parent for path in paths) if paths[1:] else paths
        followed = " ".join([command("status", first), *map(quoted, more)])
        print(f"Submitted, not finished. Follow with: {followed} --watch")
        print_tracking(owning_launch(submissions[0].launch))

    for request in real:
        with launch_environment(request.cfg):
            if request.finished:
                assert request.last
                work = "" if evaluated_run(request.run) else f" its {request.last.cfg.epochs} epochs"
                log.info("%s has finished%s already.", request.run.name, work)
                Tracker(request.last).flush()
                update_views(owning_launch(request.last), request.cfg.tracking, now=True)
                results[request.run.path] = _result(request.last, Outcome("completed"))
            elif request.launcher == "local":
                results[request.run.path] = _run_locally(request)
    awaited = [(request, item.launch) for request, item in zip(queued, submissions, strict=True)]
    for launch, outcome in wait([pair for pair in awaited if pair[0].cfg.launcher.wait], details):
        results[launch.run.path] = _result(launch, outcome)
    return list(results.values())


def _with_own_models(request: Request) -> Request:
    """For reading their sizes. A model from another run may be gone but for this run's links."""
    run = request.run
    models = {
        key: model | {"folder": str(run.kept_model(key))} if run.kept_model(key).is_dir() else model
        for key, model in request.pins.models.items()
    }
    return replace(request, pins=replace(request.pins, models=models))


def _will_judge(request: Request) -> bool:
    return request.cfg.uses_judge and not request.finished


@cache
def _sweep_name() -> str:
    """One for the whole command, since a sweeper may hand over its runs in several batches."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def _run_locally(request: Request) -> Result:
    launch = begin(request)
    log.info("Running %s on this machine.", quoted(launch.run.path))
    with progress_bars() as bars:
        outcome = run_here(launch, RunProgress(launch, bars, named=False).show)
    return _result(launch, outcome)


def _result(launch: Launch, outcome: Outcome) -> Result:
    if outcome.state != "completed":
        steps = next_steps(launch.run.path)
        if "grade" in (outcome.stage or "") and launch.run.pins.reward_sources:
            steps += "\nAdd --update-reward to that if you have corrected the reward."
        return RlxError(f"{launch.run.name} {outcome}\n{steps}")
    if not evaluated_run(launch.run):
        print_result(launch)
        for line in view_lines(launch, launch.cfg.tracking):
            print(line)
    for change in launch.run.pins.reward_changes[-1:]:
        log.warning(
            "The reward was corrected from epoch %d. Earlier scores are the old one's.", change["epoch"]
        )
    return scores(launch.run, launch.graph).get(launch.cfg.epochs)
