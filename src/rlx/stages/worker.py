"""The process of one rank: `python -m rlx.stages.worker RUN LAUNCH [UNIT]`."""

import gc
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rlx.errors import RlxError
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.timing import Clock
from rlx.stages.protocol import INTERRUPTED, MARK, start_logging
from rlx.world import World

log = logging.getLogger("rlx")

_LOST_PEER = re.compile(r"Dist\w*Error|NCCL|gloo|Connection (closed|reset)", re.IGNORECASE)


def main(run: str, number: str, unit: str | None = None) -> int:
    born = time.time()
    warned, tell = _connect_to_supervisor()
    # Importing torch and reading shards make millions of objects, and few of them are garbage.
    gc.set_threshold(100_000)
    start_logging()
    # After the connection, so that a broken environment is reported like any other failure.
    try:
        from rlx.stages.context import Context, Interrupted
        from rlx.stages.walk import walk
    except ImportError as error:
        log.exception("The environment is incomplete.")
        tell(cause=f"{sys.executable} cannot run rlx: {error}")
        return 1

    try:
        launch = Launch(Run.open(run), int(number))
        cfg, env = launch.cfg, os.environ
        world = World.join(0 if unit else cfg.sampler_ranks(int(env["WORLD_SIZE"])))
        state_every = 1 if unit else cfg.checkpoint.every
        clock = Clock(launch.record["started"], born, has_gpu=bool(env["RLX_GPUS"]))
        cpus = int(env["RLX_CPUS"])
        with Context(launch.run, cfg, launch.graph, world, state_every, cpus, warned, clock) as ctx:
            walk(ctx, launch.graph.unit(unit) if unit else None, lambda stage: _announce(stage, tell))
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
        lost_peer = os.environ["WORLD_SIZE"] != "1" and bool(_LOST_PEER.search(cause))
        if lost_peer:
            # If the peer failed, its own cause should be recorded first.
            time.sleep(5)
        tell(cause=cause, lost_peer=lost_peer)
        return 1
    return 0


def _announce(stage: Any, tell: Callable[..., None]) -> None:
    log.info("Starting %s.", stage)
    tell(stage=stage.name, epoch=stage.epoch)


def _connect_to_supervisor() -> tuple[Callable[[], bool], Callable[..., None]]:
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
        print(MARK + json.dumps(message), file=outgoing, flush=True)

    threading.Thread(target=listen, daemon=True).start()
    return warning.is_set, tell


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    # Tearing down torch takes a second, and hangs if a peer has gone.
    os._exit(status)
