"""A real Slurm of the tests' own. They never submit to the machine's cluster, if it has one."""

import os
import re
import shutil
import signal
import socket
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import call, rlx, stage, status, until
from needs import ROOT, need

SCRIPT = ROOT / ".ci/slurm-cluster"


def need_programs(*names):
    missing = [name for name in names if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    need(not missing, f"needs a Slurm to start, and finds no {missing}")


def free_ports(count):
    """The first of `count` free ports in a row, below those that the kernel hands out."""
    for first in range(17000 + os.getpid() % 500 * 20, 32000, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


@contextmanager
def own_cluster(conf="", accounting=False):
    """Yields the path of its slurm.conf."""
    need_programs(
        "slurmctld", "slurmd", "sbatch", "munged", *(["slurmdbd", "mariadbd"] if accounting else [])
    )
    # Short, because it holds Unix sockets.
    folder = tempfile.mkdtemp(prefix="rlx-slurm.", dir="/tmp")
    env = os.environ | {"CLUSTER_PORT": str(free_ports(6)), "CLUSTER_CONF": conf}
    try:
        call([SCRIPT, "start", folder, *(["--accounting"] if accounting else [])], env=env)
        yield f"{folder}/slurm.conf"
    finally:
        _end_stuck_steps(folder)
        call([SCRIPT, "stop", folder])
        shutil.rmtree(folder)


def _end_stuck_steps(folder):
    """The step of a node that was set down waits for ever to report, and its slurmd waits for it."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            ours = (process / "cwd").readlink() == Path(folder, "log")
            if ours and (process / "comm").read_text().startswith("slurmstepd"):
                os.kill(int(process.name), signal.SIGKILL)


def queue(run=None):
    """Rows of (id, label, state, dependency), for one run or all."""
    lines = call(["squeue", "--noheader", "--array", "--format=%i|%j|%T|%E"]).stdout.splitlines()
    rows = [line.split("|") for line in lines]
    return [
        (job, name.partition(":")[0], state, dependency)
        for job, name, state, dependency in rows
        if run is None or f":{Path(run).name}:" in name
    ]


def job_field(job_id, field):
    return call(
        ["squeue", "--noheader", "--states=all", f"--Format={field}:80", f"--jobs={job_id}"]
    ).stdout.strip()


def ended(run):
    """The run's status, once nothing of it is in the queue."""
    until(lambda: not queue(run), f"the jobs of {run}", patience=600)
    return status(run)


def completes(run):
    assert ended(run)["state"] == "completed", rlx("logs", run).stdout


def logged(run, job_id, text, times=1):
    def found():
        return any(
            file.read_text().count(text) >= times
            for file in Path(run).glob(f"launches/*/logs/{job_id}_*log.out")
        )

    until(found, f"{text!r} in the log of job {job_id}")


def heavy_imports(run, name, epoch):
    """The large libraries that a stage's job imported, in a run with PYTHONPROFILEIMPORTTIME set."""
    heavy = {"torch", "transformers", "deepspeed", "mlflow", "pandas", "datasets", "scipy", "sklearn", "peft"}
    logs = Path(run).glob(f"launches/*/logs/{stage(run, name, epoch)['job_id']}_*log.out")
    # By their submodules, since the report also lists imports that failed.
    return heavy & set(re.findall(r"(?m)^import time:.*\| +(\w+)\.", "".join(map(Path.read_text, logs))))


def shims(folder, **scripts):
    """An environment in which these Slurm commands first run the given shell lines."""
    folder.mkdir(exist_ok=True)
    for name, lines in scripts.items():
        (folder / name).write_text(f'#!/bin/bash\nreal={shutil.which(name)}\n{lines}\nexec $real "$@"\n')
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
