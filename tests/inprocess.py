"""Runs the real stages in this process, which spares each run its imports."""

import contextlib
import shutil

from harness import weights

from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import begin, create_runs
from rlx.runs.checkpoints import prune, publish_final
from rlx.runs.metrics import reports
from rlx.runs.shards import read_shard
from rlx.stages.context import Context, Interrupted
from rlx.stages.walk import walk


def start(cfg, runs_dir):
    """What the launch command does, up to starting the ranks."""
    check_settings(cfg)
    cfg.runs_dir = str(runs_dir)
    shutil.rmtree(scratch := runs_dir / ".scratch", ignore_errors=True)
    request = Preflight(scratch).request(cfg)
    create_runs([request], "sweep")
    return request.last if request.finished else begin(request)


def context(launch, **options):
    return Context(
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
