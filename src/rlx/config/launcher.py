"""Where a run executes and what it asks Slurm for. Nothing here changes its results."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rlx.errors import require, require_at_least, require_choice

LAUNCHERS = ("auto", "local", "slurm", "allocation")
JOB_KINDS = ("prepare", "sample", "grade", "judge", "train", "monitor", "allocation")

# Slurm takes one spelling of each of these requests, so the most specific level supplies all of it.
_GPUS = ("gres", "gpus_per_task", "gpus_per_node")
_CPUS = ("cpus_per_gpu", "cpus_per_task")
_MEMORY = ("mem_per_gpu", "mem_per_cpu", "mem_gb")
# Given for the whole launcher, these still apply only to jobs that run a model.
_MODEL_ONLY = (*_GPUS, "nodes", "tasks_per_node", "cpus_per_gpu", "mem_per_gpu")
# rlx sets these itself, and the graph depends on them.
_RESERVED = {"array", "dependency", "job-name", "output", "error", "kill-on-invalid-dep", "wrap", "wait"}
_RESERVED |= {"nodes", "ntasks", "ntasks-per-node", "time", "export"}


@dataclass(kw_only=True)
class Resources:
    """Slurm settings, under the names that hydra-submitit-launcher gives them. None means not set."""

    partition: str | None = None
    qos: str | None = None
    account: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    comment: str | None = None
    timeout_min: int | None = None
    nodes: int | None = None
    # Ranks on each node. By default, one for each GPU.
    tasks_per_node: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    gres: str | None = None
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    # Memory on each node.
    mem_gb: int | None = None
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    # Tasks of one array that may run at once.
    array_parallelism: int | None = None
    # How long before the time limit a job saves its progress and requeues.
    signal_delay_s: int | None = None
    # Shell lines that run before the job: modules, conda, a virtual environment.
    setup: list[str] | None = None
    # Any other sbatch option, such as {mail-type: FAIL}.
    additional_parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def gpus(self) -> int:
        """GPUs on each node."""
        for item in (self.gres or "").split(","):
            name, *rest = item.split(":")
            if name == "gpu":
                return int(rest[-1]) if rest and rest[-1].isdigit() else 1
        return (self.gpus_per_task or 0) * (self.tasks_per_node or 1) or self.gpus_per_node or 0

    def check(self, key: str) -> None:
        for name in (item.name for item in fields(Resources)):
            value = getattr(self, name)
            if isinstance(value, int):
                least = 0 if name in ("gpus_per_node", "mem_gb") else 1
                require(value >= least, f"{key}.{name}", value, f"at least {least}")
            elif isinstance(value, str):
                require(value.isprintable(), f"{key}.{name}", value, "one line of text")
        for line in self.setup or []:
            require(
                isinstance(line, str), f"{key}.setup", line, "a list of shell lines; quote one with a colon"
            )
        for name, value in self.additional_parameters.items():
            where = f"{key}.additional_parameters.{name}"
            free = re.fullmatch(r"[\w-]+", name) and name.replace("_", "-") not in _RESERVED
            require(free, where, value, "an sbatch option that rlx does not set itself")
            require(str(value).isprintable(), where, value, "one line of text")


_DEFAULTS = {
    "prepare": Resources(timeout_min=60, cpus_per_task=2),
    "sample": Resources(timeout_min=240, cpus_per_task=4, gpus_per_node=1),
    "grade": Resources(timeout_min=60, cpus_per_task=4),
    "train": Resources(timeout_min=240, cpus_per_task=4),
    "monitor": Resources(timeout_min=30, cpus_per_task=1),
}


@dataclass(kw_only=True)
class LauncherConfig(Resources):
    """Slurm settings given here hold for every job, unless its kind has its own."""

    kind: str = "auto"
    # Stay until the run ends, show its progress, and return its score to Hydra.
    wait: bool = False
    # Print the graph and the sbatch settings, and submit nothing.
    dry_run: bool = False
    # Epochs that are queued at a time.
    window: int = 4
    # Jobs and array tasks that a whole sweep may hold in the queue. Lower site limits are detected.
    max_queued: int = 400
    # Restarts in a row, without progress, that a job is allowed after time-outs, pre-emption or node failure.
    max_num_timeout: int = 3
    # How long a file written on one node may take to appear on another.
    filesystem_wait_s: int = 60
    # GPUs that train asks for where no other setting says. Large models raise it.
    default_train_gpus: int = 1
    # With rollout.staleness, the ranks of a resident run that sample while the others train. None takes half,
    # and 0 has all ranks take turns.
    sampler_ranks: int | None = None
    # Environment variables for every stage. Those that look like secrets are never saved.
    env: dict[str, str] = field(default_factory=dict)
    # A command that stages run under, such as [apptainer, exec, --nv, image.sif].
    container: list[str] = field(default_factory=list)
    # The interpreter for stages. By default the one that launched the run.
    python: str | None = None

    prepare: Resources = field(default_factory=Resources)
    sample: Resources = field(default_factory=Resources)
    grade: Resources = field(default_factory=Resources)
    # For a judge's or an expert's jobs, over those of `sample`, or of `grade` where it is an endpoint.
    judge: Resources = field(default_factory=Resources)
    train: Resources = field(default_factory=Resources)
    # The small job that extends the window or records the run's end.
    monitor: Resources = field(default_factory=Resources)
    allocation: Resources = field(default_factory=Resources)

    def check(self, key: str = "launcher") -> None:
        super().check(key)
        require_choice(f"{key}.kind", self.kind, LAUNCHERS)
        require_at_least(1, self, key, "window")
        require_at_least(3, self, key, "max_queued")
        require_at_least(
            0, self, key, "max_num_timeout", "default_train_gpus", "filesystem_wait_s", "sampler_ranks"
        )
        for name in self.env:
            require(name.isidentifier(), f"{key}.env", name, "the name of an environment variable")
        for kind in JOB_KINDS:
            getattr(self, kind).check(f"{key}.{kind}")
        for name in ("nodes", "tasks_per_node"):
            value = getattr(self.monitor, name)
            require(value in (None, 1), f"{key}.monitor.{name}", value, "1")

    def resources(self, kind: str, like: str = "sample") -> Resources:
        """What a job of this kind asks for. A judge's settings lie over those of the kind `like`."""
        inherited = (
            _overlay(self._inherited(like), getattr(self, like)) if kind == "judge" else self._inherited(kind)
        )
        found = _overlay(inherited, getattr(self, kind))
        found.nodes = found.nodes or 1
        found.tasks_per_node = found.tasks_per_node or found.gpus or 1
        found.signal_delay_s = found.signal_delay_s or 300
        return found

    def _inherited(self, kind: str) -> Resources:
        if kind == "allocation":
            return self._largest()
        shared: dict[str, Any] = {} if kind in ("sample", "train") else dict.fromkeys(_MODEL_ONLY)
        if kind == "monitor":
            # It must stay small, whatever the other jobs need.
            shared |= dict.fromkeys(("cpus_per_task", "mem_gb"))
            shared["timeout_min"] = min(self.timeout_min or 30, 30)
        default = _DEFAULTS[kind]
        if kind == "train":
            default = replace(default, gpus_per_node=self.default_train_gpus)
        return _overlay(default, replace(self, **shared))

    def _largest(self) -> Resources:
        """Train's settings, grown to fit any stage."""
        stages = [self.resources(kind) for kind in ("train", "sample", "judge", "grade", "prepare")]
        most_gpus = max(stages, key=lambda stage: stage.gpus)
        largest = replace(stages[0], **{name: getattr(most_gpus, name) for name in _GPUS})
        for name in ("nodes", "timeout_min", "mem_gb"):
            setattr(
                largest, name, max(getattr(stage, name) or 0 for stage in stages) or getattr(largest, name)
            )
        if largest.mem_gb:
            largest.mem_per_cpu = largest.mem_per_gpu = None
        ranks = max(stage.tasks_per_node or 1 for stage in stages[:3])
        if not largest.cpus_per_gpu:
            cpus_per_node = max((stage.cpus_per_task or 1) * (stage.tasks_per_node or 1) for stage in stages)
            largest.cpus_per_task = math.ceil(cpus_per_node / ranks)
        # Left unset where it only follows the GPUs, so that it follows launcher.allocation's too.
        largest.tasks_per_node = None if ranks == largest.gpus and not largest.gpus_per_task else ranks
        return largest


def _overlay(base: Resources, specific: Resources) -> Resources:
    given = {item.name: getattr(specific, item.name) for item in fields(Resources)}
    given = {name: value for name, value in given.items() if value is not None}
    given["additional_parameters"] = base.additional_parameters | specific.additional_parameters
    # A gres that names no GPU, such as scratch space, goes beside the GPU request.
    gpus = _GPUS if "gpu" in (specific.gres or base.gres or "") else _GPUS[1:]
    for spellings in (gpus, _CPUS, _MEMORY):
        if chosen := next((name for name in spellings if name in given), None):
            given |= {name: None for name in spellings if name != chosen}
    return replace(base, **given)
