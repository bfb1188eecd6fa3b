"""Holds a sweep's estimates against the site, so that what cannot fit is refused before it queues."""

import logging
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rlx.config.launcher import Resources
from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.estimates.disk import DiskNeed, estimate_disk
from rlx.estimates.memory import JobShape, MemoryNeed, estimate_memory, has_unknown_needs
from rlx.estimates.need import Need
from rlx.estimates.sizes import Sizes, model_sizes
from rlx.launchers import hardware, slurm
from rlx.launchers.fit import sampling_lane
from rlx.launchers.hardware import GIB, Hardware
from rlx.launchers.local import place_here
from rlx.launchers.obstacles import Obstacle, obstacles
from rlx.launchers.preflight import Request
from rlx.launchers.sbatch import job_kinds
from rlx.reporting.text import size

log = logging.getLogger(__name__)
T = TypeVar("T")

# A job that exceeds its request is killed, so it asks for this much more than the estimate.
_MARGIN = 1.25
# Where the type is unknown, a run is warned if it would not fit the commonest large GPU.
_USUAL_GPU = 80 * GIB
_LESS_DISK = "Choose a larger runs_dir, keep fewer checkpoints (checkpoint.keep), or set trainer.lora.rank."


@dataclass(frozen=True)
class Shortfall:
    subject: str
    text: str
    remedy: str
    # Whether even the least that the run needs does not fit.
    certain: bool


@dataclass(frozen=True)
class Estimate:
    # By kind of job. A local run has the one entry `local`.
    memory: dict[str, MemoryNeed]
    disk: DiskNeed


class Site:
    """Slurm's answers, each asked for once in a sweep. A dry run may be made where Slurm does not answer."""

    def __init__(self, must_answer: bool = True) -> None:
        self._must_answer, self._answers = must_answer, slurm.available()
        self._known: dict[str, Any] = {}

    def nodes(self, resources: Resources) -> Hardware:
        return self._ask(hardware.partition_nodes, resources) or Hardware(
            gpu=hardware.requested_gpu(resources)
        )

    def obstacles(self, resources: Resources, key: str) -> list[Obstacle]:
        return self._ask(obstacles, resources, key) or []

    def _ask(self, question: Callable[..., T], resources: Resources, *more: str) -> T | None:
        key = repr((question, resources, more))
        if self._answers and key not in self._known:
            try:
                with slurm.using(resources.cluster):
                    self._known[key] = question(resources, *more)
            except slurm.SlurmError as error:
                if self._must_answer:
                    raise
                log.warning("Warning: the jobs' requests are not checked, since %s", error)
                self._answers = False
        return self._known.get(key)


def estimate(cfg: Config, launcher: str, sizes: Sizes) -> Estimate:
    shapes = _job_shapes(cfg, launcher)
    memory = {
        kind: estimate_memory(cfg, sizes, "allocation" if kind == "local" else kind, shape)
        for kind, shape in shapes.items()
    }
    return Estimate(memory, estimate_disk(cfg, sizes, launcher, any(each.on_gpu for each in shapes.values())))


def check_capacity(requests: Sequence[Request]) -> None:
    """Sets each job's memory request, and refuses a sweep that cannot fit. A dry run is only warned."""
    requests = [request for request in requests if not request.finished]
    found: dict[Shortfall, None] = {}
    disks, site = [], Site(must_answer=not all(each.cfg.launcher.dry_run for each in requests))
    for request in requests:
        cfg = request.cfg
        sizes = model_sizes(cfg, request.pins.models)
        needs = estimate(cfg, request.launcher, sizes) if sizes else None
        for shortfall in review_memory(cfg, request.launcher, needs, site):
            subject = f"{shortfall.subject} of model={cfg.model.name}" if requests[1:] else shortfall.subject
            found[replace(shortfall, subject=subject)] = None
        found |= dict.fromkeys(_review_requests(cfg, request.launcher, site))
        if needs:
            disks.append((request.run.path, needs.disk))
    found |= dict.fromkeys(review_disk(disks))

    refuses = any(each.cfg.launcher.refuse_unfit and not each.cfg.launcher.dry_run for each in requests)
    refusals = []
    for each in found:
        message = f"The {each.subject} {each.text}. {each.remedy}"
        if each.certain and refuses:
            refusals.append(message)
        else:
            log.warning("Warning: %s", message)
    if refusals:
        ending = "Nothing was started. To launch regardless, set launcher.refuse_unfit=false."
        raise RlxError("\n".join([*refusals, ending]))


def review_memory(cfg: Config, launcher: str, needs: Estimate | None, site: Site) -> list[Shortfall]:
    """Also fills in `cfg.launcher.estimated_mem_gb`."""
    cfg.launcher.estimated_mem_gb = {}
    found: list[Shortfall] = []
    for kind, need in needs.memory.items() if needs else ():
        if launcher == "local":
            offered = hardware.this_machine(with_gpus=need.gpu.most > 0)
            found += _review_host(cfg, kind, need.host, offered.host, "this machine has")
        else:
            offered = site.nodes(cfg.resources(kind))
            found += _request_memory(cfg, kind, need.host, offered, site)
        found += _review_gpu(cfg, kind, need.gpu, offered)
    return found


def _review_requests(cfg: Config, launcher: str, site: Site) -> Iterator[Shortfall]:
    for kind in job_kinds(cfg, launcher) if launcher != "local" else ():
        for each in site.obstacles(cfg.resources(kind), f"launcher.{kind}"):
            text = f"{'can never start' if each.certain else 'cannot start now'}. {each.reason.rstrip('.')}"
            yield Shortfall(_job_name(kind), text, each.remedy, each.certain)


def review_disk(runs: Sequence[tuple[Path, DiskNeed]]) -> Iterator[Shortfall]:
    by_device = defaultdict(list)
    for path, need in runs:
        by_device[nearest_existing(path).stat().st_dev].append((path, need))
    for together in by_device.values():
        folder, subject = nearest_existing(together[0][0]), "sweep" if together[1:] else "run"
        # A run that is being continued has some of its files already.
        new = [need for path, need in together if not path.exists()]
        # Runs need not replace their checkpoints at the same moment.
        least = sum(each.kept for each in new) + max(
            (each.checkpoints - each.kept for each in new), default=0
        )
        space = Need(least, sum(need.checkpoints + need.samples for _, need in together))
        if space.most > (free := shutil.disk_usage(folder).free):
            text = f"needs {_amount(space, free)} of disk, and {folder} has {size(free)} free"
            yield Shortfall(subject, text, _LESS_DISK, space.least > free)
        inodes, system = sum(need.inodes for _, need in together), os.statvfs(folder)
        # Some file systems do not count them.
        if system.f_files and inodes > system.f_favail:
            text = f"makes about {inodes:,.0f} files, and {folder} has {system.f_favail:,} inodes free"
            remedy = "Choose another runs_dir, or lower rollout.shards."
            yield Shortfall(subject, text, remedy, sum(each.inodes for each in new) > 2 * system.f_favail)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _job_shapes(cfg: Config, launcher: str) -> dict[str, JobShape]:
    if launcher == "local":
        place = place_here(cfg.launcher)
        return {"local": JobShape(1, place.world_size, place.cpus, place.gpus, sampling_lane(cfg, launcher))}
    shapes = {}
    for kind in job_kinds(cfg, launcher):
        asked = cfg.resources(kind)
        ranks = asked.tasks_per_node or 1
        cpus = asked.cpus_per_task or math.ceil((asked.cpus_per_gpu or 1) * max(asked.gpus, 1) / ranks)
        lane = sampling_lane(cfg, launcher) if kind == "allocation" else 0
        shapes[kind] = JobShape(asked.nodes or 1, ranks, cpus, asked.gpus > 0, lane)
    return shapes


def _request_memory(cfg: Config, kind: str, need: Need, offered: Hardware, site: Site) -> Iterator[Shortfall]:
    resources = cfg.resources(kind)
    if resources.asks_for_memory:
        # With 0, Slurm gives the whole node's.
        if resources.mem_gb:
            yield from _review_host(cfg, kind, need, resources.mem_gb * GIB, "its mem_gb gives it")
        return
    yield from _review_host(cfg, kind, need, offered.host, "the largest node has")
    wanted = math.ceil(need.most * _MARGIN / GIB)
    if offered.host:
        wanted = min(wanted, int(offered.host // GIB))
    # A request never gives a job less than it would have had, where that may matter.
    enough = offered.default_host >= wanted * GIB if offered.default_host else has_unknown_needs(cfg, kind)
    if not wanted or enough:
        return
    # Some sites hand out memory with the CPUs or GPUs, and refuse a job that asks for it.
    if not any(
        each.certain for each in site.obstacles(replace(resources, mem_gb=wanted), f"launcher.{kind}")
    ):
        cfg.launcher.estimated_mem_gb[kind] = wanted


def _review_host(
    cfg: Config, kind: str, need: Need, offered: float | None, where: str
) -> Iterator[Shortfall]:
    if offered and need.most > offered:
        text = f"needs {_amount(need, offered)} of host memory, and {where} {size(offered)}"
        more = (
            "Use a larger machine"
            if kind == "local"
            else f"Raise launcher.{kind}.mem_gb or change its partition"
        )
        less = {
            "grade": "lower reward.workers or reward.sandbox.memory_mb",
            "train": "use more nodes (launcher.train.nodes) or adapters (trainer.lora.rank)",
        }.get(
            kind, "lower rollout.concurrency or trainer.memory.micro_batch_tokens, or set trainer.lora.rank"
        )
        yield Shortfall(_job_name(kind), text, f"{more}, or {less}.", need.least > offered)


def _review_gpu(cfg: Config, kind: str, need: Need, offered: Hardware) -> Iterator[Shortfall]:
    stated = cfg.launcher.gpu_memory_gb
    known = stated * GIB if stated else offered.gpu
    if need.most <= (limit := known or _USUAL_GPU):
        return
    has = f"each has {size(known)}" if known else "their size is unknown (launcher.gpu_memory_gb gives it)"
    text = f"needs {_amount(need, limit)} on each GPU, and {has}"
    if kind in ("sample", "judge"):
        remedy = f"Choose larger GPUs with launcher.{kind}.gres, or a smaller model."
    else:
        memory = cfg.trainer.memory
        helps = {
            "trainer.memory.micro_batch_tokens (lower)": need.least <= limit,
            "launcher.train.gpus_per_node or .nodes (more)": kind != "local",
            "trainer.memory.zero_stage=3": memory.zero_stage < 3 and kind != "local",
            "trainer.memory.offload=true": not memory.offload and not cfg.trainer.lora.rank,
            "trainer.lora.rank=16": not cfg.trainer.lora.rank,
        }
        remedy = f"These would help: {', '.join([*filter(helps.get, helps), 'larger GPUs'])}."
    yield Shortfall(_job_name(kind), text, remedy, bool(known) and need.least > limit)


def _job_name(kind: str) -> str:
    return "run" if kind == "local" else f"{kind} job"


def _amount(need: Need, offered: float) -> str:
    return f"at least {size(need.least)}" if need.least > offered else f"up to {size(need.most)}"
