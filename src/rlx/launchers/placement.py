"""Where a Slurm task stands among the ranks of its job, and how they reach each other."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
from submitit.slurm.slurm import SlurmJobEnvironment

from rlx.config.launcher import Resources
from rlx.errors import RlxError
from rlx.launchers.ranks import Placement
from rlx.launchers.supervisor import free_port
from rlx.runs.manifest import read_json
from rlx.runs.publish import appears, write_json


def place_in_job(
    resources: Resources, address_file: Path, give_up: Callable[[], bool] = lambda: False
) -> Placement:
    """Rank 0 picks a port that is really free, and leaves its address for the others in `address_file`."""
    env = os.environ
    rank, size, nodes = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "JOB_NUM_NODES"))
    visible = len(os.sched_getaffinity(0))
    cpus = min(visible, int(env.get("SLURM_CPUS_PER_TASK") or max(1, visible * nodes // size)))
    host, port = "127.0.0.1", 0
    if size > 1:
        if rank == 0:
            write_json(address_file, [socket.gethostname() if nodes > 1 else host, free_port()])
        elif not appears(address_file, patience=600, give_up=give_up):
            raise RlxError(
                f"Rank 0 never wrote {address_file}. The run must be on a file system that all nodes share."
            )
        host, port = read_json(address_file)
    interface = gloo_interface(SlurmJobEnvironment().hostnames) if nodes > 1 else None
    ranks = [(rank, int(env["SLURM_LOCALID"]))]
    return Placement(ranks, size, nodes, (host, port), cpus, cpus, resources.gpus > 0, interface)


def gloo_interface(nodes: Sequence[str]) -> str | None:
    """None where gloo's own choice is right.

    gloo listens on whatever the host name resolves to. Where that is a loopback address or nothing, no other
    node could reach it, so this gives the interface that leads to them.
    """
    with suppress(OSError):
        if not ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback:
            return None
    own = next((each for each in _own_addresses(nodes) if not ip_address(each).is_loopback), None)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, listed in interfaces if any(each.address == own for each in listed)), None)


def _own_addresses(nodes: Sequence[str]) -> Iterator[str]:
    """This machine's address on the route to each node."""
    for node in nodes:
        with suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(node, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                # This looks up the route, and sends nothing.
                probe.connect(address)
                yield probe.getsockname()[0]
