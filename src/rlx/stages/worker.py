"""The process of one rank: `python -m rlx.stages.worker RUN LAUNCH [UNIT]`."""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TextIO

from rlx.errors import RlxError
from rlx.imports import import_arrow, import_transformers, start_quickly
from rlx.plan import Stage, Unit
from rlx.runs.activity import ActivityRecorder
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.timing import Clock
from rlx.stages.kernel_cache import keeping_kernels
from rlx.stages.protocol import INTERRUPTED, MARK, Interrupted, start_logging
from rlx.world import World

log = logging.getLogger("rlx")

# A connection that worked has ended. One that never came about is a fault of the settings.
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited", re.IGNORECASE)
_NEVER_CONNECTED = re.compile(r"socket\w*Connect|connectFullMesh|Connection refused")
_OF_TORCH = re.compile(r"Dist\w*Error|NCCL|gloo", re.IGNORECASE)


def main(run: str, number: str, unit: str | None = None) -> int:
    born = time.time()
    warned, tell, stacks = _connect_to_supervisor()
    # A crash in native code, such as NCCL's abort, leaves a stack in the log.
    faulthandler.enable()
    start_quickly()
    start_logging()
    # After the connection, so that a broken environment is reported like any other failure.
    try:
        import_arrow()
        from rlx.stages.heartbeat import beat_interval_s, start_heartbeat
        from rlx.stages.runner import StageRunner
        from rlx.stages.walk import walk
    except ImportError as error:
        log.exception("The environment is incomplete.")
        tell(cause=f"{sys.executable} cannot run rlx: {error}")
        return 1

    try:
        launch = Launch(Run.open(run), int(number))
        cfg, env = launch.cfg, os.environ
        if "WORLD_SIZE" not in env:
            raise RlxError(
                "The container hides the job's environment. Take --cleanenv or --containall out of "
                "launcher.container."
            )
        start_heartbeat(beat_interval_s(cfg.launcher), tell, stacks)
        only = launch.graph.unit(unit) if unit else None
        if not only or _reads_a_model(launch, only.stage):
            import_transformers()
        world = World.join(0 if unit else cfg.sampler_ranks(int(env["WORLD_SIZE"])))
        state_every = 1 if unit else cfg.checkpoint.every
        clock = Clock(launch.record["started"], born, has_gpu=bool(env["RLX_GPUS"]))
        cpus = int(env["RLX_CPUS"])
        if unit:
            # A job has nothing to go on with.
            cfg = replace(cfg, checkpoint=replace(cfg.checkpoint, background=False))
        with (
            ActivityRecorder(launch, unit, bool(env["RLX_GPUS"]), born) as activity,
            StageRunner(launch.run, cfg, launch.graph, world, state_every, cpus, warned, clock) as runner,
        ):
            try:
                if world.leads:
                    _try_the_sandbox(launch, unit)
                with _kept_kernels(launch, only, world):
                    walk(runner, only, partial(_announce, tell, activity))
            finally:
                tell(leaving=True)
    except Interrupted:
        log.info("Stopped on a warning, with progress saved.")
        return INTERRUPTED
    except RlxError as error:
        log.error("%s", error)
        tell(cause=str(error))
        return 1
    except Exception as error:
        log.exception("The stage failed.")
        cause = f"{type(error).__name__}: {error}"
        lost_peer = os.environ["WORLD_SIZE"] != "1" and is_lost_peer(cause)
        if lost_peer:
            # If the peer failed, its own cause should be recorded first.
            time.sleep(5)
        tell(cause=cause, lost_peer=lost_peer)
        return 1
    return 0


def is_lost_peer(cause: str) -> bool:
    return bool(_OF_TORCH.search(cause) and _LOST_PEER.search(cause) and not _NEVER_CONNECTED.search(cause))


def _reads_a_model(launch: Launch, stage: Stage) -> bool:
    return stage.job != "grade" and not (stage.job == "judge" and launch.cfg.judge.url)


def _kept_kernels(launch: Launch, unit: Unit | None, world: World) -> AbstractContextManager[None]:
    """A resident rank keeps its own in memory."""
    if not (unit and launch.cfg.launcher.keep_kernels):
        return nullcontext()
    return keeping_kernels(launch.path / "kernels" / unit.stage.kind, saves=world.leads)


def _try_the_sandbox(launch: Launch, unit: str | None) -> None:
    """Before sampling is paid for. The launch tried it only on its own machine, outside any container."""
    from rlx.rewards.config import RUN_TESTS, RewardConfig
    from rlx.rewards.grader import reward_for
    from rlx.rewards.preflight import preflight

    cfg, stages = launch.cfg, launch.graph.stages
    if unit:
        here, there = ((each.partition, each.constraint) for each in map(cfg.resources, ("prepare", "grade")))
        elsewhere = launch.graph.unit(unit).stage.kind == "prepare" and here == there
    else:
        elsewhere = launch.launcher != "local" or bool(cfg.launcher.container)
    if elsewhere and any(stage.kind == "grade" for stage in stages):
        kinds = launch.run.pins.data["kinds"]
        if any(reward_for(term, kind) in RUN_TESTS for term in cfg.reward.terms() for kind in kinds):
            preflight(RewardConfig(name="code", sandbox=cfg.reward.sandbox), {}, {"function"}, {"tests"})


def _announce(tell: Callable[..., None], activity: ActivityRecorder, stage: Stage) -> None:
    activity.begin(stage)
    log.info("Starting %s.", stage)
    tell(stage=stage.name, epoch=stage.epoch)


def _connect_to_supervisor() -> tuple[Callable[[], bool], Callable[..., None], TextIO]:
    """Take the standard streams for the protocol, out of reach of libraries and children."""
    incoming, outgoing = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    warning = threading.Event()

    def listen() -> None:
        while os.read(incoming, 1):
            warning.set()
        # A rank without a supervisor must not go on writing beside the next launch.
        os.killpg(0, signal.SIGKILL)

    def tell(**message: Any) -> None:
        # In one write, since two threads speak.
        os.write(outgoing.fileno(), f"{MARK}{json.dumps(message)}\n".encode())

    threading.Thread(target=listen, daemon=True).start()
    return warning.is_set, tell, outgoing


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    # Tearing down torch takes a second, and hangs if a peer has gone.
    os._exit(status)
