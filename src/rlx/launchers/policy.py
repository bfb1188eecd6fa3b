"""A site's partitions, associations and QOS, and which of their limits bind a job.

The order in which they override each other is that of Slurm's guide, "Resource Limits".
"""

import logging
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rlx.config.launcher import Resources
from rlx.launchers.commands import SlurmError, call, seconds

log = logging.getLogger(__name__)

Row = dict[str, str]

# By sacctmgr's name for each limit: what it bounds. Lists of trackable resources (TRES) name that themselves.
_SHARED = {"MaxWall": "minutes", "GrpJobs": "running", "GrpSubmit": "queued"}
_SHARED |= dict.fromkeys(("MaxTRES", "MaxTRESPerNode", "MaxTRESMins", "GrpTRES"), "")
_OF_ASSOCIATION = _SHARED | {"MaxJobs": "running", "MaxSubmit": "queued"}
_OF_QOS = _SHARED | {"MaxJobsPU": "running", "MaxJobsPA": "running"}
_OF_QOS |= {"MaxSubmitPU": "queued", "MaxSubmitPA": "queued", "MaxTRESPU": "", "MaxTRESPA": "", "MinTRES": ""}
_OVERRIDES = {"MaxJobsPU": "MaxJobs", "MaxSubmitPU": "MaxSubmit"}


@dataclass(frozen=True)
class Source:
    """An account or a QOS."""

    kind: str
    name: str
    # The accounts, QOS or partitions whose jobs count towards its limits.
    members: frozenset[str]

    def counts(self, *names_of_job: str) -> bool:
        """Takes a job's account, QOS and partition."""
        account, qos, partition = names_of_job
        return {"account": account, "QOS": qos}.get(self.kind, partition) in self.members


@dataclass(frozen=True)
class Limit:
    source: Source
    # Such as MaxTRESPU.
    name: str
    # minutes, running, queued, or a TRES such as cpu, mem (in MiB) or gres/gpu:a100.
    resource: str
    amount: int


@dataclass(frozen=True)
class Policy:
    partitions: dict[str, Row]
    # These are empty where the site enforces no limits.
    associations: list[Row] = field(default_factory=list)
    qos: dict[str, Row] = field(default_factory=dict)
    default_account: str = ""

    @classmethod
    def read(cls, settings: Mapping[str, str]) -> "Policy":
        lines = call("scontrol", "--all", "--oneliner", "show", "partitions").splitlines()
        rows = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines if "PartitionName=" in line]
        partitions = {row["PartitionName"]: row for row in rows}
        if not re.search("limits|qos", settings.get("AccountingStorageEnforce", "")):
            return cls(partitions)
        user, cluster = pwd.getpwuid(os.getuid()).pw_name, f"cluster={settings['ClusterName']}"
        try:
            associations = _associations(user, cluster)
            qos = {row["Name"]: row for row in _table(("qos",), ("Name", "Flags", *_OF_QOS))}
            users = _table(("user", f"name={user}", cluster), ("DefaultAccount",))
        except SlurmError as error:
            log.warning("Cannot read the limits of this site's accounts, so they are not checked: %s", error)
            return cls(partitions)
        if "limits" not in settings["AccountingStorageEnforce"]:
            limited = _OF_ASSOCIATION | _OF_QOS
            for row in (*associations, *qos.values()):
                row.update(dict.fromkeys(limited, ""))
        return cls(partitions, associations, qos, users[0]["DefaultAccount"] if users else "")

    @property
    def accounts(self) -> list[str]:
        """Those that the user belongs to."""
        return sorted({row["Account"] for row in self.associations if row["User"]})

    def partitions_for(self, resources: Resources) -> list[Row]:
        names = resources.partitions
        found = self.partitions.items()
        return [row for name, row in found if (name in names if names else row["Default"] == "YES")]

    def account_of(self, resources: Resources) -> str:
        return str(resources.options.get("account") or resources.account or self.default_account).lower()

    def qos_of(self, resources: Resources, partition: Row) -> str:
        own = next(self._lineage(resources, partition), {})
        allowed = own.get("QOS") or "normal"
        default = own.get("DefaultQOS") or ("normal" if "," in allowed else allowed)
        return str(resources.options.get("qos") or resources.qos or default).lower()

    def flags(self, resources: Resources, partition: Row) -> list[str]:
        return self.qos.get(self.qos_of(resources, partition), {}).get("Flags", "").split(",")

    def limits(self, resources: Resources, partition: Row) -> list[Limit]:
        name, shared = self.qos_of(resources, partition), partition["QoS"]
        alike = frozenset(each for each, row in self.partitions.items() if row["QoS"] == shared)
        sources = [Source("partition's QOS", shared, alike), Source("QOS", name, frozenset([name]))]
        if "OverPartQOS" in self.flags(resources, partition):
            sources.reverse()
        found: dict[tuple[str, str], Limit] = {}
        for source in sources:
            for limit in _limits_in(self.qos.get(source.name, {}), _OF_QOS, source):
                found.setdefault((_OVERRIDES.get(limit.name, limit.name), limit.resource), limit)
        # A group's limit holds at every level. Of any other, the nearest does.
        groups, overridden = [], set(found)
        members = frozenset([self.account_of(resources)])
        for row in self._lineage(resources, partition):
            for limit in _limits_in(row, _OF_ASSOCIATION, Source("account", row["Account"], members)):
                if not limit.name.startswith("Grp"):
                    found.setdefault((limit.name, limit.resource), limit)
                elif (limit.name, limit.resource) not in overridden:
                    groups.append(limit)
        return [*found.values(), *groups]

    def _lineage(self, resources: Resources, partition: Row) -> Iterator[Row]:
        """The user's association, then its account and each account above that."""
        account = self.account_of(resources)
        own = {
            row["Partition"]: row for row in self.associations if row["User"] and row["Account"] == account
        }
        if row := own.get(partition["PartitionName"]) or own.get(""):
            yield row
        above = {row["Account"]: row for row in self.associations if not row["User"]}
        while row := above.pop(account, None):
            yield row
            account = row["ParentName"]


def _associations(user: str, cluster: str) -> list[Row]:
    """The user's, and those of the accounts above them, which have no user. A site may have very many."""
    columns = ("Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS", *_OF_ASSOCIATION)
    found = _table(("associations", cluster, f"user={user}"), columns)
    asked = {""}
    while names := {row[column] for row in found for column in ("Account", "ParentName")} - asked:
        asked |= names
        rows = _table(("associations", cluster, f"account={','.join(names)}"), columns)
        found += [row for row in rows if not row["User"]]
    return found


def _table(what: tuple[str, ...], columns: tuple[str, ...]) -> list[Row]:
    said = call("sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={','.join(columns)}")
    return [dict(zip(columns, line.split("|"), strict=False)) for line in said.splitlines()]


def _limits_in(row: Row, kinds: Mapping[str, str], source: Source) -> Iterator[Limit]:
    for name, resource in kinds.items():
        if not (value := row.get(name)):
            continue
        if resource == "minutes":
            yield Limit(source, name, resource, (seconds(value) or 0) // 60)
        elif resource:
            yield Limit(source, name, resource, int(value))
        else:
            for tres, _, text in (item.partition("=") for item in value.split(",")):
                if (found := amount(text, base="M" if tres == "mem" else "")) is not None:
                    yield Limit(source, name, tres, found)


def amount(text: str, base: str = "M") -> int | None:
    """Of a size such as 1.5G, in the unit `base`, which a bare number has too."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)B?", text.upper())):
        return None
    units = ["", *"KMGTP"]
    return int(float(match[1]) * 1024 ** (units.index(match[2] or base) - units.index(base)))
