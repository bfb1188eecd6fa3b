"""Runs a graph on this machine, with one resident rank for each GPU."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable

from rlx.config.launcher import LauncherConfig
from rlx.errors import Stopped
from rlx.launchers.ending import HEARTBEAT_S, complete, conclude
from rlx.launchers.ranks import Placement
from rlx.launchers.supervisor import Unfinished, Warnings, free_port, supervise
from rlx.plan import Stage
from rlx.runs.launch import Launch, Outcome
from rlx.tracking.tracker import Tracker

# How long a rank may take to save its progress after SIGTERM.
_GRACE_S = 120


def run_here(launch: Launch, show: Callable[[], None]) -> Outcome:
    tracker = Tracker(launch)
    last_stage: Stage | None = None
    beat = time.monotonic()
    terminated_at = None

    def tick(stage: Stage | None) -> bool:
        nonlocal last_stage, beat, terminated_at
        now = time.monotonic()
        tracker.poll(changed=stage != last_stage)
        if stage != last_stage:
            last_stage = stage
            show()
        if now > beat + HEARTBEAT_S:
            beat = now
            (launch.path / "heartbeat").touch()
        if warnings.received == signal.SIGTERM:
            terminated_at = terminated_at or now
            if now > terminated_at + _GRACE_S:
                raise Unfinished
        return warnings.received is not None

    try:
        with Warnings() as warnings:
            outcome = supervise(launch, None, place_here(launch.cfg.launcher), None, tick)
        if outcome and launch.cfg.launcher.container and warnings.received and not launch.outcome():
            # The signal may have reached the container too, which does not survive it.
            raise Unfinished
    except KeyboardInterrupt:
        conclude(launch, Outcome("cancelled", "by Ctrl-C"), tracker)
        raise
    except Unfinished as error:
        assert warnings.received
        conclude(
            launch, Outcome("cancelled", f"by {warnings.received.name}, with its progress saved"), tracker
        )
        # Inside a job of submitit's, its own handler may now requeue the job.
        if callable(warnings.before[warnings.received]):
            signal.raise_signal(warnings.received)
        raise Stopped(f"Stopped by {warnings.received.name}. The same command continues the run.") from error
    show()
    return conclude(launch, outcome, tracker) if outcome else complete(launch, tracker)


def place_here(cfg: LauncherConfig) -> Placement:
    wants_gpus = any(cfg.resources(kind).gpus for kind in ("sample", "train"))
    gpus = _gpus() if wants_gpus else 0
    size = cfg.train.tasks_per_node or cfg.tasks_per_node or gpus or 1
    cpus = max(1, len(os.sched_getaffinity(0)) // size)
    threads = min(cpus, cfg.train.cpus_per_task or cfg.cpus_per_task or cpus)
    ranks = [(rank, rank) for rank in range(size)]
    return Placement(ranks, size, 1, ("127.0.0.1", free_port()), cpus, threads, gpus > 0)


def _gpus() -> int:
    """Counted without torch, which the launching process never imports."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles")])
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU ") for line in listed.splitlines())
