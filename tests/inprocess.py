"""Runs the real stages in this process, which spares each run its imports."""

import contextlib
import shutil
from dataclasses import replace
from unittest import mock

from harness import weights

from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import begin, create_runs
from rlx.plan import Stage
from rlx.runs.advantages import advantage_key, read_advantages
from rlx.runs.checkpoints import prune
from rlx.runs.final import publish_final
from rlx.runs.metrics import reports
from rlx.runs.shards import read_shard
from rlx.stages.protocol import Interrupted
from rlx.stages.runner import StageRunner
from rlx.stages.walk import walk


def start(cfg, runs_dir):
    """What the launch command does, up to starting the ranks."""
    check_settings(cfg)
    cfg.runs_dir = str(runs_dir)
    shutil.rmtree(scratch := runs_dir / ".scratch", ignore_errors=True)
    request = Preflight(scratch).request(cfg)
    # MLflow is told nothing here, and making its store takes longer than a small run.
    with mock.patch("rlx.launchers.start.create_store"):
        create_runs([request], "sweep")
    # No rank will import the launch's copy of the code, whose hundreds of files are slow to sync.
    with mock.patch("rlx.runs.launch.copy_code"):
        return request.last if request.finished else begin(request)


def context(launch, **options):
    return StageRunner(
        launch.run, launch.cfg, launch.graph, state_every=launch.cfg.checkpoint.every, cpus=1, **options
    )


def walk_through(cfg, runs_dir, warned=False):
    """To the end, without telling MLflow. If `warned`, it stops and starts afresh wherever it can."""
    for _ in range(500):
        launch = start(cfg, runs_dir)
        with contextlib.suppress(Interrupted), context(launch, warned=lambda: warned) as ctx:
            walk(ctx)
        launch.closed.touch()
        if not launch.pending():
            publish_final(launch.run, launch.cfg, launch.graph)
            prune(launch.run, launch.cfg, launch.graph)
            return launch
    raise AssertionError("The run makes no progress.")


def results(launch):
    metrics = {
        (found.stage, key): value
        for found in reports(launch.run, launch.graph)
        for key, value in found.values.items()
    }
    return weights(launch.run.final), metrics


def metric(launch, key):
    return [found.values[key] for found in reports(launch.run, launch.graph) if key in found.values]


def trajectories(launch, epoch, stage):
    return [
        item for shard in sorted(launch.run.epoch(epoch).glob(f"{stage}/*")) for item in read_shard(shard)
    ]


def with_advantages(launch, epoch):
    """The epoch's graded trajectories, each with the advantage that was stored for it."""
    stored, found = (
        read_advantages(launch.run, launch.cfg, Stage("train", epoch)),
        trajectories(launch, epoch, "grade"),
    )
    return [replace(item, advantage=stored.get(advantage_key(item))) for item in found]
