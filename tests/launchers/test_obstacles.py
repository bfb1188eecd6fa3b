"""Whether a request can ever start. A real Slurm with accounting is the oracle."""

import getpass
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from cluster import free_ports, job_field, own_cluster
from harness import MINIMAL, call, launch, rlx, status, until

from rlx.config.launcher import Resources
from rlx.launchers import slurm
from rlx.launchers.obstacles import obstacles
from rlx.launchers.sbatch import sbatch_flags

SITE = """AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
PartitionName=short Nodes=ALL MaxTime=30 MaxNodes=1
PartitionName=private Nodes=ALL AllowQos=small"""
RULES = """add account school GrpTRES=gres/gpu=4
add account lab parent=school MaxWall=600
add account old
add qos small MaxWall=60 MaxTRESPerJob=mem=8G MaxTRESPerUser=cpu=6 MaxTRESPerNode=gres/gpu=1
modify qos small set Flags=PartitionTimeLimit MaxSubmitJobsPerUser=30
add qos long MaxWall=2000 MinTRESPerJob=gres/gpu=1
add user {user} account=lab MaxSubmitJobs=50 qos=normal,small,long
add user {user} account=old MaxSubmitJobs=0"""
USUAL = Resources(
    account="lab", nodes=1, tasks_per_node=1, cpus_per_task=1, timeout_min=5, signal_delay_s=300
)


@pytest.fixture(scope="module")
def site():
    with own_cluster(SITE, accounting=True) as conf, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", conf)
        for rule in RULES.format(user=getpass.getuser()).splitlines():
            call(["sacctmgr", "--immediate", *rule.split()])
        until(
            lambda: "Account=old UserName=" + getpass.getuser() in slurm.call("scontrol", "show", "assoc"),
            "it",
        )
        yield conf


REQUESTS = [
    ({}, None),
    ({"account": "old"}, "launcher.account (you have: lab, old"),
    ({"account": "nope"}, "launcher.account to one of yours (lab, old"),
    ({"qos": "nope"}, "long, normal, small"),
    ({"partition": "nope"}, "main, short, private"),
    ({"constraint": "nope"}, "job.constraint"),
    ({"timeout_min": 700}, "account lab (MaxWall) allows at most 600"),
    ({"timeout_min": 700, "qos": "long", "gpus_per_node": 1}, None),
    ({"qos": "long"}, "0 GPUs, and the QOS long (MinTRES) requires at least 1"),
    ({"nodes": 3, "gpus_per_node": 2}, "6 GPUs, and the account school (GrpTRES) allows at most 4"),
    ({"qos": "small", "timeout_min": 70}, "Lower job.timeout_min, or choose another job.qos"),
    ({"qos": "small", "mem_gb": 10}, "Lower job.mem_gb"),
    ({"qos": "small", "mem_per_cpu": "5G", "cpus_per_task": 2}, "Lower job.mem_per_cpu"),
    ({"qos": "small", "nodes": 2, "cpus_per_task": 4}, "Lower job.cpus_per_task or .nodes"),
    ({"qos": "small", "gres": "gpu:2"}, "Lower job.gres"),
    ({"partition": "short", "timeout_min": 50}, "partition short allows at most 30"),
    ({"partition": "short", "timeout_min": 50, "qos": "small"}, None),
    ({"partition": "short,main", "timeout_min": 50}, None),
    ({"partition": "short", "nodes": 2}, "Lower job.nodes"),
    ({"partition": "private"}, "job.qos"),
    ({"partition": "private", "qos": "small"}, None),
    ({"gpus_per_node": 3}, "3 GPUs on each node, and the nodes of the partition main have at most 2"),
    ({"gpus_per_node": "a100:1"}, "of the type a100"),
    ({"nodes": 2, "tasks_per_node": 4, "cpus_per_task": 4}, "16 CPUs on each node"),
    ({"mem_gb": 100}, "Lower job.mem_gb"),
    ({"nodes": 5}, "has at most 4"),
]


def test_it_agrees_with_slurm_on_which_jobs_start(site):
    jobs = {}
    for changes, words in REQUESTS:
        resources = replace(USUAL, **changes)
        found = obstacles(resources, "job")
        said = " ".join(f"{each.reason} {each.remedy}" for each in found if each.certain)
        assert words in said if words else not found, (changes, found)
        flags = [*sbatch_flags(resources), "--parsable", "--output=/dev/null", "--wrap=true"]
        if job := call(["sbatch", *flags], check=False).stdout.strip():
            jobs[job] = words is None
        assert job or words, changes

    until(
        lambda: all(job_field(job, "State") == "COMPLETED" for job in jobs if jobs[job]), "those that can", 60
    )
    waiting = slurm.queue()
    slurm.cancel(jobs)
    assert {job.id for job in waiting} == {job for job in jobs if not jobs[job]}
    assert not {job.reason for job in waiting} & {"None", "Priority", "Resources"}


def test_nodes_that_are_only_drained_are_no_reason_to_refuse(site):
    node = "NodeName=127.0.0.1"
    call(["scontrol", "update", node, "State=DRAIN", "Reason=test"])
    found = obstacles(replace(USUAL, nodes=4), "job")
    call(["scontrol", "update", node, "State=RESUME"])
    assert [each.certain for each in found] == [False]


def test_only_the_limits_of_the_account_and_qos_in_use_count(site):
    def room(**changes):
        return slurm.limits([replace(USUAL, **changes)]).room

    until(lambda: not slurm.queue(), "an empty queue")
    assert (room(), room(qos="small"), room(account="old")) == (50, 30, 0)
    job = call(
        ["sbatch", "--parsable", "--hold", "--account=lab", "--array=1-3", "--wrap=true"]
    ).stdout.strip()
    assert (room(), room(qos="small"), room(account="old")) == (47, 30, 0)
    slurm.cancel([job])


@pytest.fixture
def other_cluster(site, tmp_path):
    """A second controller on the same database. Its nodes never start."""
    changes = {"ClusterName": "other", "SlurmctldPort": free_ports(1), "StateSaveLocation": tmp_path}
    changes |= {"SlurmctldPidFile": tmp_path / "pid"}
    text = re.sub("AccountingStorageEnforce=.*", "", Path(site).read_text())
    for name, value in changes.items():
        text = re.sub(rf"(?m)^{name}=.*", f"{name}={value}", text)
    # It must not speak to the first one's nodes.
    (conf := tmp_path / "slurm.conf").write_text(re.sub(r" Port=\d+", f" Port={free_ports(2) + 1}", text))
    env = os.environ | {"SLURM_CONF": str(conf), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
    with subprocess.Popen(["slurmctld", "-D", "-c", "-i"], env=env, stderr=subprocess.DEVNULL) as controller:
        try:
            until(lambda: call(["sinfo", "--clusters=other"], check=False).returncode == 0, "it", 60)
            yield
        finally:
            controller.kill()


def test_a_run_is_followed_and_cancelled_on_the_cluster_that_it_went_to(other_cluster, runs):
    def jobs_on(cluster):
        with slurm.using(cluster):
            return slurm.queue()

    held = ("+launcher.additional_parameters.hold=true", "launcher.account=lab")
    launch(runs, *MINIMAL, "name=away", *held, env=os.environ | {"SLURM_CLUSTERS": "other"})
    assert len(jobs_on("other")) == 6 and not jobs_on(None)
    assert status(runs / "away")["state"] == "pending"
    rlx("cancel", runs / "away", env=os.environ | {"SLURM_CLUSTERS": "test"})
    assert not jobs_on("other")
