"""Submits jobs through submitit."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from rlx.config.launcher import JOB_KINDS, LauncherConfig, Resources
from rlx.config.schema import Config
from rlx.config.secrets import hide
from rlx.launchers import slurm
from rlx.launchers.setup import checked
from rlx.plan import plan
from rlx.runs.launch import Launch

log = logging.getLogger(__name__)

_RENAMED = {"timeout_min": "time", "tasks_per_node": "ntasks_per_node", "mem_gb": "mem"}


def warning_lead_s(resources: Resources) -> int:
    assert resources.signal_delay_s and resources.timeout_min
    return min(resources.signal_delay_s, resources.timeout_min * 60 // 3)


def adopt_sbatch_variables(cfg: LauncherConfig) -> None:
    """sbatch lets these beat a script's settings. So they become defaults, and sbatch never sees them."""
    for name in ("account", "partition", "qos", "constraint"):
        setattr(cfg, name, getattr(cfg, name) or os.environ.get(f"SBATCH_{name.upper()}"))
    if reservation := os.environ.get("SBATCH_RESERVATION"):
        cfg.additional_parameters.setdefault("reservation", reservation)
    cluster = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    # Several are named to see their queues together, and one run cannot span them.
    if cluster and cluster != "all" and "," not in cluster and not cfg.cluster:
        cfg.additional_parameters["clusters"] = cluster


def sbatch_settings(resources: Resources) -> dict[str, Any]:
    """Resources under the names that submitit's Slurm executor takes."""
    given = {name: value for name, value in asdict(resources).items() if value not in (None, {}, [])}
    if "mem_gb" in given:
        given["mem_gb"] = f"{resources.mem_gb}GB"
    if not resources.gpus_per_node:
        given.pop("gpus_per_node", None)
    options = {name.replace("_", "-"): name for name in resources.additional_parameters}
    if (resources.tasks_per_node or 1) > 1 and (resources.gpus_per_task or "gpus-per-task" in options):
        # Asked for by task, GPUs are also bound to tasks, and NCCL fails where a rank cannot see its peers'.
        given.pop("gpus_per_task", None)
        given.get("additional_parameters", {}).pop(options.get("gpus-per-task"), None)
        counts = resources.gpus_by_type.items()
        given["gpus_per_node"] = ",".join(f"{name}:{count}".lstrip(":") for name, count in counts)
    # Slurm's warning comes up to a minute early, which in a short job is at once. There the job's own
    # clock is the only warning.
    lead = warning_lead_s(resources)
    given["signal_delay_s"] = lead if lead >= 120 else 0
    return {_RENAMED.get(name, name): value for name, value in given.items()}


def sbatch_flags(resources: Resources) -> list[str]:
    """The same request, as sbatch's own options."""
    settings = sbatch_settings(resources)
    for ours in ("setup", "array_parallelism"):
        settings.pop(ours, None)
    settings |= settings.pop("additional_parameters", {})
    settings["signal"] = f"USR2@{lead}" if (lead := settings.pop("signal_delay_s")) else None
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in settings.items()
        if value is not None
    ]


def srun_arguments(resources: Resources) -> list[str]:
    # Slurm 22.05's srun does not inherit the job's CPUs per task.
    cpus = [f"--cpus-per-task={resources.cpus_per_task}"] if resources.cpus_per_task else []
    return ["--kill-on-bad-exit=1", "--export=ALL", *cpus]


def job_kinds(cfg: Config, launcher: str) -> list[str]:
    """The kinds of job that a run submits."""
    used = {"allocation"} if launcher == "allocation" else {stage.job for stage in plan(cfg).stages}
    return [*(kind for kind in JOB_KINDS if kind in used), "monitor"]


def submit(
    launch: Launch,
    label: str,
    kind: str,
    dependency: str,
    function: Callable[..., None],
    items: Sequence[Any],
) -> list[str]:
    """Queue `function(run, launch number, item)` for each item, as one job or one array."""
    resources = launch.cfg.resources(kind)
    name = f"{label}:{launch.run.name}:{launch.token}"
    settings = sbatch_settings(resources)
    code = shlex.quote(str(launch.path / "code"))
    snapshot = f'export PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    report = ["env", f"PYTHONPATH={launch.path / 'code'}", sys.executable, "-P", "-m", "rlx.launchers.job"]
    setup = checked(resources.setup or [], [*report, str(launch.run.path), str(launch.number)])
    # Slurm warns every process of a job. Apptainer's die of SIGUSR2, but nothing minds SIGURG.
    harmless = {"signal": f"URG@{settings['signal_delay_s']}"} if launch.cfg.launcher.container else {}
    settings |= {
        "job_name": name,
        "dependency": dependency or None,
        # Sites that enforce keys refuse submitit's own.
        "wckey": None,
        "stderr_to_stdout": True,
        "srun_args": srun_arguments(resources),
        "setup": [*setup, snapshot],
        "additional_parameters": {"kill-on-invalid-dep": "yes", "export": "ALL"}
        | harmless
        | ({} if {"no-requeue", "no_requeue"} & resources.additional_parameters.keys() else {"requeue": True})
        | resources.additional_parameters,
    }
    count = len(items)
    for delay in (*slurm.RETRY_DELAYS_S, None):
        try:
            with outside_any_job():
                executor = submitit.SlurmExecutor(launch.path / "logs")
                executor.update_parameters(**settings)
                jobs = executor.map_array(
                    function, [str(launch.run.path)] * count, [launch.number] * count, items
                )
            return [job.job_id for job in jobs]
        except (FailedJobError, OSError, RuntimeError) as error:
            reason = hide(_reason(error))
            if delay is None or not slurm.is_busy(reason):
                raise slurm.SlurmError(f"Slurm refused the {kind} job: {reason}") from error
            log.warning("Slurm is busy; submitting again in %d s.", delay)
            time.sleep(delay)
            # A submission can succeed although its answer is lost.
            with slurm.using(resources.cluster):
                slurm.cancel(job.id for job in slurm.queue(launch.token) if job.name == name)
    raise AssertionError


def _reason(error: BaseException) -> str:
    lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
    return "; ".join(filter(None, lines)) or type(error).__name__


@contextmanager
def outside_any_job() -> Iterator[None]:
    """Hide this job's variables from sbatch: a job that inherits them takes itself for this one."""
    kept = {name: value for name, value in os.environ.items() if name == "SLURM_CONF"}
    # Each monitor passes on its environment, setup lines applied, so search paths would grow without end.
    kept |= {
        name: ":".join(dict.fromkeys(value.split(":")))
        for name, value in os.environ.items()
        if name.endswith("PATH")
    }
    own = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")
    with submitit.helpers.clean_env(own if slurm.inside_job() else own[:1]), environment(kept):
        yield


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
