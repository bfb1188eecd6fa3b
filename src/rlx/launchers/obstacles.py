"""Whether a job can ever start on this site, and which setting would help.

Slurm accepts many a job that it then leaves pending for ever, and so does `sbatch --test-only`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rlx.config.launcher import Resources
from rlx.config.secrets import hide
from rlx.launchers.commands import SlurmError, call, is_busy, seconds, site_settings, using
from rlx.launchers.policy import Limit, Policy, Row, amount
from rlx.launchers.sbatch import outside_any_job, sbatch_flags

# For each resource that Slurm limits: its name in a sentence, and the setting that asks for it.
_RESOURCES = {
    "minutes": ("minutes", "timeout_min"),
    "node": ("nodes", "nodes"),
    "cpu": ("CPUs", "cpus_per_task"),
    "mem": ("MiB of memory", "mem_gb"),
    "gres/gpu": ("GPUs", "gpus_per_node"),
}
_GOES_ON = " Jobs save their progress before the limit and go on."


@dataclass(frozen=True)
class Obstacle:
    reason: str
    remedy: str
    # False if it may pass by itself, as when nodes are down or the queue is full.
    certain: bool = True


def obstacles(resources: Resources, key: str) -> list[Obstacle]:
    """Empty if the job can start. `key` is where its settings are, such as launcher.train."""
    with using(resources.cluster):
        try:
            policy = Policy.read(site_settings())
        except SlurmError as error:
            if is_busy(str(error)) or not resources.cluster:
                raise
            remedy = "Set launcher.additional_parameters.clusters to one that `sacctmgr show clusters` lists."
            return [Obstacle(_sentence(error), remedy)]
        refusal = _refusal(resources)
        if refusal and (named := _bad_name(refusal, policy, key)):
            return [named]
        job = _Job(resources, key, policy)
        each = [
            list(job.obstacles(partition, bool(refusal))) for partition in policy.partitions_for(resources)
        ]
    # Of several partitions, one that fits is enough.
    found = min(each, key=lambda own: (any(item.certain for item in own), len(own)), default=[])
    return [_unexplained(refusal, key)] if refusal and not any(item.certain for item in found) else found


def _refusal(resources: Resources) -> str | None:
    """Slurm itself judges the request, with the site's own submission filters."""
    try:
        # The request names its cluster itself.
        with using(None), outside_any_job():
            call("sbatch", "--test-only", *sbatch_flags(resources), "--wrap=true")
    except SlurmError as error:
        if is_busy(str(error)):
            raise
        return _sentence(error)
    return None


def _sentence(error: SlurmError) -> str:
    lines = [
        re.sub(r"^.*(error|failure|failed): ", "", line).rstrip(".") for line in hide(str(error)).splitlines()
    ]
    return f"Slurm says: {'; '.join(filter(None, lines))}."


def _bad_name(refusal: str, policy: Policy, key: str) -> Obstacle | None:
    accounts = ", ".join(policy.accounts) or "see `sshare -U`"
    qos = ", ".join(
        sorted({name for row in policy.associations if row["User"] for name in row["QOS"].split(",")})
    )
    remedies = {
        "invalid account": f"Set launcher.account to one of yours ({accounts}) that may use {key}.partition.",
        "invalid qos": f"Set {key}.qos to one that this account and partition allow (you have: {qos}).",
        "invalid partition": f"Set {key}.partition to one of: {', '.join(policy.partitions)}.",
        "no partition specified": f"Set {key}.partition to one of: {', '.join(policy.partitions)}.",
        "invalid feature": f"Change {key}.constraint to a feature that `sinfo -o %f` lists.",
        "invalid generic resource": f"Change {key}.gres or .gpus_per_node to what `sinfo -o %G` lists.",
    }
    return next(
        (Obstacle(refusal, each) for words, each in remedies.items() if words in refusal.lower()), None
    )


def _unexplained(refusal: str, key: str) -> Obstacle:
    if re.search("(Max|Grp)Submit", refusal):
        return Obstacle(refusal, "Wait for some jobs of this account or QOS to end.", certain=False)
    # Slurm says the same of nodes that are only down, drained or reserved.
    if re.search("node configuration is not available|Required node not available", refusal):
        remedy = f"See `sinfo` for nodes that are down, and check {key}.partition, .constraint and .exclude."
        return Obstacle(refusal, remedy, certain=False)
    return Obstacle(refusal, f"Change what it names under {key}, or ask the site's administrators.")


@dataclass(frozen=True)
class _Job:
    resources: Resources
    key: str
    policy: Policy

    @property
    def on_each_node(self) -> dict[str, int]:
        """By Slurm's names for them. Memory that is left to the site's default counts as none."""
        asked, cpus = self.resources, self.resources.cpus
        sizes = (
            (asked.options.get("mem") or f"{asked.mem_gb or 0}G", 1),
            (asked.options.get("mem-per-cpu") or asked.mem_per_cpu, cpus),
            (asked.options.get("mem-per-gpu") or asked.mem_per_gpu, asked.gpus),
        )
        memory = max((amount(str(size)) or 0) * count for size, count in sizes)
        typed = {f"gres/gpu:{name.lower()}": count for name, count in asked.gpus_by_type.items() if name}
        return {"node": 1, "gres/gpu": asked.gpus, **typed, "cpu": cpus, "mem": memory}

    def obstacles(self, partition: Row, refused: bool) -> Iterator[Obstacle]:
        yield from self._of_partition(partition)
        # Where Slurm has found nodes for it, Slurm knows best.
        if refused:
            yield from self._of_nodes(partition["PartitionName"])
        for limit in self.policy.limits(self.resources, partition):
            yield from self._of_limit(limit)

    def _of_partition(self, partition: Row) -> Iterator[Obstacle]:
        asked, policy, where = self.resources, self.policy, f"the partition {partition['PartitionName']}"
        if (state := partition["State"]) != "UP":
            remedy = f"Choose another {self.key}.partition, unless it will be back soon."
            yield Obstacle(f"The partition {partition['PartitionName']} is {state}.", remedy, state != "DOWN")
        if policy.associations:
            names = {"Accounts": policy.account_of(asked), "Qos": policy.qos_of(asked, partition)}
            for what, name in names.items():
                allowed, denied = (partition.get(f"{how}{what}", "").split(",") for how in ("Allow", "Deny"))
                if name in denied or (any(allowed) and not {name, "ALL"} & set(allowed)):
                    setting = f"{self.key}.qos" if what == "Qos" else "launcher.account"
                    only = f", only {', '.join(allowed)}" if name not in denied else ""
                    # Newer releases also admit the accounts below those that are listed.
                    reason = f"The partition {partition['PartitionName']} does not admit {name}{only}."
                    yield Obstacle(reason, f"Change {setting} or {self.key}.partition.", what == "Qos")

        # A QOS can lift these limits. If the site's QOS cannot be read, this job's may.
        flags, certain = policy.flags(asked, partition), bool(policy.qos or not asked.qos)
        minutes, nodes = (seconds(partition["MaxTime"]) or math.inf) / 60, asked.nodes or 1
        if (asked.timeout_min or 0) > minutes and "PartitionTimeLimit" not in flags:
            yield self._too_much("minutes", asked.timeout_min or 0, int(minutes), f"{where} allows", certain)
        if nodes > (most := amount(partition["MaxNodes"], "") or nodes) and "PartitionMaxNodes" not in flags:
            yield self._too_much("node", nodes, most, f"{where} allows", certain)
        if nodes < (least := int(partition["MinNodes"])) and "PartitionMinNodes" not in flags:
            yield self._too_little("node", nodes, least, where, certain)
        for resource, name in (("cpu", "MaxCPUsPerNode"), ("mem", "MaxMemPerNode")):
            if (wanted := self.on_each_node[resource]) > (most := amount(partition.get(name, "")) or wanted):
                yield self._too_much(resource, wanted, most, f"{where} allows", each=" on each node")

    def _of_nodes(self, partition: str) -> Iterator[Obstacle]:
        shown = ("--noheader", "--exact", f"--partition={partition}", "--format=%D|%c|%m|%G")
        nodes: list[dict[str, int]] = []
        for alike, cpus, memory, gres in (line.split("|") for line in call("sinfo", *shown).splitlines()):
            has = {"node": 1, "cpu": int(cpus.rstrip("+")), "mem": int(memory.rstrip("+")), "gres/gpu": 0}
            for name, number in re.findall(r"\bgpu(:[^:,(]+)?:(\d+)", gres.lower()):
                has |= {f"gres/gpu{name}": int(number), "gres/gpu": has["gres/gpu"] + int(number)}
            nodes += [has] * int(alike)
        where, wanted, count = f"the partition {partition}", self.on_each_node, self.resources.nodes or 1
        types = sorted({name.partition(":")[2] for has in nodes for name in has if ":" in name})
        short = {
            name: most
            for name, asked in wanted.items()
            if asked > (most := max((has.get(name, 0) for has in nodes), default=0))
        }
        for name, most in short.items():
            if ":" in name and not most:
                offered = f"its types are {', '.join(types)}" if types else "it names no types"
                reason = f"No node of {where} has GPUs of the type {name.partition(':')[2]}: {offered}."
                yield Obstacle(reason, f"Change {self._setting(name)} or {self.key}.partition.")
            elif ":" not in name or "gres/gpu" not in short:
                yield self._too_much(
                    name, wanted[name], most, f"the nodes of {where} have", each=" on each node"
                )
        fitting = sum(all(has.get(name, 0) >= asked for name, asked in wanted.items()) for has in nodes)
        if not short and fitting < count:
            yield self._too_much("node", count, fitting, f"of those that are large enough, {where} has")

    def _of_limit(self, limit: Limit) -> Iterator[Obstacle]:
        asked, who = self.resources, f"the {limit.source.kind} {limit.source.name} ({limit.name})"
        other = {"account": "launcher.account", "QOS": f"{self.key}.qos"}.get(limit.source.kind)
        if limit.resource in ("queued", "running"):
            if not limit.amount:
                choices = f" (you have: {', '.join(self.policy.accounts)})" * (limit.source.kind == "account")
                remedy = f"Choose another {other or f'{self.key}.partition'}{choices}."
                yield Obstacle(f"No job may be {limit.resource} under {who}.", remedy)
            return
        if limit.resource.partition(":")[0] not in _RESOURCES:
            return
        per_node, minutes = limit.name == "MaxTRESPerNode", asked.timeout_min or 0
        wanted = self.on_each_node.get(limit.resource, 0) * (1 if per_node else asked.nodes or 1)
        if limit.name == "MinTRES":
            # Slurm may add CPUs and memory of its own accord.
            if wanted < limit.amount:
                certain = limit.resource not in ("cpu", "mem")
                yield self._too_little(limit.resource, wanted, limit.amount, who, certain, other)
        elif limit.name == "MaxTRESMins":
            if wanted * minutes > limit.amount:
                allows = f"at this size {who} allows"
                yield self._too_much("minutes", minutes, limit.amount // wanted, allows, other=other)
        elif (wanted := minutes if limit.resource == "minutes" else wanted) > limit.amount:
            each = " on each node" * per_node
            yield self._too_much(
                limit.resource, wanted, limit.amount, f"{who} allows", each=each, other=other
            )

    def _too_much(
        self,
        resource: str,
        wanted: int,
        most: int,
        allows: str,
        certain: bool = True,
        each: str = "",
        other: str | None = None,
    ) -> Obstacle:
        reason = f"It asks for {wanted} {_noun(resource)}{each}, and {allows} at most {most}."
        nodes = " or .nodes" * (
            not each and resource not in ("minutes", "node") and self.resources.nodes != 1
        )
        remedy = (
            f"Lower {self._setting(resource)}{nodes}, or choose another {other or f'{self.key}.partition'}."
        )
        return Obstacle(reason, remedy + _GOES_ON * (resource == "minutes"), certain)

    def _too_little(
        self, resource: str, wanted: int, least: int, who: str, certain: bool, other: str | None = None
    ) -> Obstacle:
        reason = f"It asks for {wanted} {_noun(resource)}, and {who} requires at least {least}."
        remedy = f"Choose another {other or f'{self.key}.partition'}, or raise {self._setting(resource)}."
        return Obstacle(reason, remedy, certain)

    def _setting(self, resource: str) -> str:
        """In the spelling that the request uses."""
        default = _RESOURCES[resource.partition(":")[0]][1]
        others = {
            "gpus_per_node": ("gpus_per_node", "gpus_per_task", "gres"),
            "cpus_per_task": ("cpus_per_gpu",),
            "mem_gb": ("mem_per_cpu", "mem_per_gpu"),
        }.get(default, ())
        return f"{self.key}.{next((name for name in others if getattr(self.resources, name)), default)}"


def _noun(resource: str) -> str:
    name, _, gpu_type = resource.partition(":")
    return f"{gpu_type} {_RESOURCES[name][0]}".lstrip()
