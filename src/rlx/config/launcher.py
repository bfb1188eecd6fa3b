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
_GPU_OPTIONS = ("gres", "gpus-per-task", "gpus-per-node", "gpus")
# Slurm takes gpu:4, gres:gpu:4 and gres/gpu:4. Other resources, such as gpumem, only begin alike.
_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?:[:=]|$)")
_TYPE_AND_COUNT = re.compile(r"(.*?)(?:(?:^|[:=])(\d+))?")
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
    # A count, or a type and a count such as a100:4.
    gpus_per_node: int | str | None = None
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
    def options(self) -> dict[str, Any]:
        """`additional_parameters`, as sbatch spells them."""
        return {name.replace("_", "-"): value for name, value in self.additional_parameters.items()}

    @property
    def partitions(self) -> list[str]:
        """Empty for the site's default."""
        return list(filter(None, str(self.options.get("partition") or self.partition or "").split(",")))

    @property
    def cpus(self) -> int:
        """CPUs on each node."""
        return (self.cpus_per_gpu or 0) * self.gpus or (self.cpus_per_task or 1) * (self.tasks_per_node or 1)

    @property
    def gpus(self) -> int:
        """GPUs on each node."""
        return sum(self.gpus_by_type.values())

    @property
    def gpus_by_type(self) -> dict[str, int]:
        """GPUs on each node, however they were asked for. The type "" is any."""
        options, tasks = self.options, self.tasks_per_node or 1
        for request, times, nodes in (
            (_gpu_part(options.get("gres") or self.gres), 1, 1),
            (options.get("gpus-per-task") or self.gpus_per_task, tasks, 1),
            (options.get("gpus-per-node") or self.gpus_per_node, 1, 1),
            (options.get("gpus"), 1, self.nodes or 1),
        ):
            items = [_GPU_GRES.sub("", item, count=1) for item in str(request).split(",")] if request else []
            matches = filter(None, map(_TYPE_AND_COUNT.fullmatch, items))
            found = {match[1]: math.ceil(int(match[2] or 1) * times / nodes) for match in matches}
            if any(found.values()):
                return found
        return {}

    @property
    def asks_for_memory(self) -> bool:
        given = any(getattr(self, name) is not None for name in _MEMORY)
        return given or not self.options.keys().isdisjoint(("mem", "mem-per-cpu", "mem-per-gpu"))

    @property
    def cluster(self) -> str | None:
        """Where the job goes, if that is not the cluster of this machine."""
        return str(name) if (name := self.options.get("clusters") or self.options.get("cluster")) else None

    def check(self, key: str) -> None:
        for name in (item.name for item in fields(Resources)):
            value = getattr(self, name)
            if isinstance(value, int):
                least = 0 if name in ("gpus_per_node", "mem_gb") else 1
                require(value >= least, f"{key}.{name}", value, f"at least {least}")
            elif isinstance(value, str):
                require(value.isprintable(), f"{key}.{name}", value, "one line of text")
        if isinstance(count := self.gpus_per_node, str):
            typed = re.fullmatch(r"([\w.+-]+:)?\d+(,[\w.+-]+:\d+)*", count)
            require(typed, f"{key}.gpus_per_node", count, "a count, or a type and a count such as a100:4")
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
    # Stop the run when no rank has made any progress for this long. None waits until the time limit.
    hang_timeout_min: float | None = 30
    # GPUs that train asks for where no other setting says. Large models raise it.
    default_train_gpus: int = 1
    # With rollout.staleness, the ranks of a resident run that sample while the others train. None takes half,
    # and 0 has all ranks take turns.
    sampler_ranks: int | None = None
    # Hand the kernels that a job compiles to the launch's later jobs. Unmeasured on a GPU.
    keep_kernels: bool = False
    # Environment variables for every stage. Those that look like secrets are never saved.
    env: dict[str, str] = field(default_factory=dict)
    # A command that stages run under, such as [apptainer, exec, --nv, image.sif].
    container: list[str] = field(default_factory=list)
    # The interpreter for stages. By default the one that launched the run.
    python: str | None = None
    # Refuse a launch that cannot fit its memory or disk, or can never start. With false, it is only warned.
    refuse_unfit: bool = True
    # The memory of one GPU, where the request does not show its type.
    gpu_memory_gb: float | None = None
    # Filled in by each launch: the mem_gb of each kind of job that asks for no memory itself.
    estimated_mem_gb: dict[str, int] = field(default_factory=dict)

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
        for name in ("gpu_memory_gb", "hang_timeout_min"):
            amount = getattr(self, name)
            require(amount is None or 0 < amount < math.inf, f"{key}.{name}", amount, "above 0, or null")
        for name in self.env:
            require(name.isidentifier(), f"{key}.env", name, "the name of an environment variable")
        for kind in JOB_KINDS:
            getattr(self, kind).check(f"{key}.{kind}")
            cluster = getattr(self, kind).cluster or self.cluster
            require(
                cluster == self.cluster and cluster != "all" and "," not in (cluster or ""),
                f"{key}.additional_parameters.clusters",
                cluster,
                "one cluster for all kinds of job, since a job cannot wait for one on another cluster",
            )
        for name in ("nodes", "tasks_per_node"):
            value = getattr(self.monitor, name)
            require(value in (None, 1), f"{key}.monitor.{name}", value, "1")

    def resources(self, kind: str, like: str = "sample") -> Resources:
        """What a job of this kind asks for. A judge's settings lie over those of the kind `like`."""
        found = self._asked(kind, like)
        if not found.asks_for_memory:
            found.mem_gb = self.estimated_mem_gb.get(kind)
        return found

    def _asked(self, kind: str, like: str = "sample") -> Resources:
        inherited = (
            _overlay(self._inherited(like), getattr(self, like)) if kind == "judge" else self._inherited(kind)
        )
        found = _overlay(inherited, getattr(self, kind))
        found.nodes = found.nodes or 1
        # Options for the whole launcher reach every job, but their GPUs add ranks only where a model runs.
        runs_model = (like if kind == "judge" else kind) in ("sample", "train", "allocation")
        gpus = (found if runs_model else replace(found, additional_parameters={})).gpus
        found.tasks_per_node = found.tasks_per_node or (gpus if kind != "monitor" else 1) or 1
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
        stages = [self._asked(kind) for kind in ("train", "sample", "judge", "grade", "prepare")]
        most_gpus = max(stages, key=lambda stage: stage.gpus)
        largest = replace(stages[0], **{name: getattr(most_gpus, name) for name in _GPUS})
        largest.additional_parameters = _other_options(largest) | _gpu_options(most_gpus)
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
        per_task = largest.gpus_per_task or "gpus-per-task" in largest.options
        largest.tasks_per_node = None if ranks == largest.gpus and not per_task else ranks
        return largest


def _overlay(base: Resources, specific: Resources) -> Resources:
    given = {item.name: getattr(specific, item.name) for item in fields(Resources)}
    given = {name: value for name, value in given.items() if value is not None}
    for spellings in (_CPUS, _MEMORY):
        if chosen := next((name for name in spellings if name in given), None):
            given |= {name: None for name in spellings if name != chosen}

    # Likewise for GPUs. What a gres names besides them, such as scratch space, goes beside any spelling.
    own = {name: getattr(specific, name) for name in _GPUS} | {"gres": _gpu_part(specific.gres) or None}
    chosen = next((name for name in _GPUS if own[name] is not None), None)
    if _gpu_options(specific):
        gpus, options = dict.fromkeys(_GPUS), _other_options(base)
    elif chosen:
        gpus = dict.fromkeys(_GPUS) | {chosen: own[chosen]}
        # A count of 0 is how a request among the options is left to stand alone.
        options = _other_options(base) if own[chosen] else base.additional_parameters
    else:
        kept = None if specific.gres == "" else _gpu_part(base.gres)
        gpus, options = {"gres": kept}, base.additional_parameters
    others = (base.gres if specific.gres is None else specific.gres) or ""
    gres = [gpus["gres"], *(item for item in others.split(",") if not _GPU_GRES.match(item))]
    given |= gpus | {"gres": ",".join(filter(None, gres)) or None}
    given["additional_parameters"] = options | specific.additional_parameters
    return replace(base, **given)


def _gpu_part(gres: str | None) -> str:
    return ",".join(filter(_GPU_GRES.match, str(gres or "").split(",")))


def _gpu_options(resources: Resources) -> dict[str, Any]:
    return {
        name: value
        for name, value in resources.additional_parameters.items()
        if name.replace("_", "-") in _GPU_OPTIONS and (name != "gres" or _gpu_part(value))
    }


def _other_options(resources: Resources) -> dict[str, Any]:
    gpus = _gpu_options(resources)
    return {name: value for name, value in resources.additional_parameters.items() if name not in gpus}
