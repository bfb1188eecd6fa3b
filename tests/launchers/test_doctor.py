import socket

import pytest
from cluster import queue, shims
from harness import SMALL, call, setting, until

from rlx.config.compose import compose
from rlx.doctor import site, visit

QUICK = (*SMALL, "launcher=slurm", "launcher.filesystem_wait_s=0")


@pytest.fixture
def here(tmp_path):
    yield setting("runs_dir", tmp_path / "a b" / "runs")
    assert not list(tmp_path.glob("[a.]*")), "the doctor left something behind"


@pytest.fixture
def partition(slurm):
    call(["scontrol", "create", "PartitionName=brief", "Nodes=ALL", "MaxTime=20", "MaxNodes=1"])
    yield "brief"
    call(["scontrol", "delete", "PartitionName=brief"])


def doctor_jobs():
    return [row for row in queue() if row[1].startswith("rlx-doctor")]


def test_a_sound_site_passes_by_real_jobs(cli, slurm, here):
    shown = cli("doctor", *QUICK, here)
    subjects = {line[9:24].strip() for line in shown.splitlines() if line.startswith("ok")}
    assert subjects >= {
        "Slurm",
        "partitions",
        "limits",
        "train job",
        "node",
        "libraries",
        "sandbox",
        "submitting",
    }
    assert shown.endswith("Ready.\n")
    # A job may still be exiting after it has answered.
    until(lambda: not doctor_jobs(), "the doctor's jobs to end", patience=60)


def test_requests_that_would_be_refused_or_wait_for_ever(partition):
    settings = [
        f"partition={partition}",
        "timeout_min=20",
        "grade.partition=nowhere",
        "prepare.timeout_min=21",
    ]
    settings += ["sample.gpus_per_node=3", "train.nodes=2"]
    cfg = compose([*QUICK, *(f"launcher.{each}" for each in settings)])
    remedies = {
        each.subject: each.remedy for each in site.check_slurm(cfg, "slurm") if each.level == "failed"
    }
    assert remedies.keys() == {"prepare job", "sample job", "grade job", "train job"}
    assert "launcher.prepare.timeout_min" in remedies["prepare job"]
    assert "launcher.grade.partition" in remedies["grade job"] and ".gpus_per_node" in remedies["sample job"]
    assert ".nodes" in remedies["train job"]


def test_faults_of_the_nodes_each_come_with_a_remedy(cli, slurm, here, tmp_path, monkeypatch):
    """One job cannot open its log, as on an unshared disk; one has no Python; one never starts."""
    faults = """case "$*" in
        *rlx-doctor-grade*) set -- "${@/#--output=*/--output=/absent/log}";;
        *rlx-doctor-monitor*) set -- --hold "$@";;
    esac"""
    monkeypatch.setenv("PATH", shims(tmp_path / "shims", sbatch=faults)["PATH"])
    monkeypatch.setattr(visit, "QUEUE_PATIENCE_S", 0)
    # With no patience, a job that must run has to have started at the first look.
    monkeypatch.setattr(visit, "sleep", lambda _: until(lambda: len(doctor_jobs()) == 1, "two jobs to end"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        tracker = f"tracking.uri=http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        shown = cli.refusal("doctor", *QUICK, here, "launcher.python=/absent/python", tracker)
    assert "a file system that all nodes share" in shown and "/absent/python: No such file" in shown
    assert "did not start (JobHeldUser)" in shown and "does not answer" in shown and "hunter2" not in shown
    assert shown.count("-> ") == 4 and "3 check(s) failed" in shown
    until(lambda: not doctor_jobs(), "the doctor's jobs to end", patience=60)


def test_a_model_too_large_for_the_disk():
    cfg = compose(["model=sdar", "model.path=someone/Model-900000B"])
    assert {(each.level, each.subject) for each in site.check_room(cfg, "local")} == {
        ("failed", "disk"),
        ("failed", "memory"),
    }
    (unknown,) = site.check_room(compose(["model=sdar", "model.path=someone/Model"]), "local")
    assert unknown.level == "ok" and "not known" in unknown.text


def test_a_rehearsal_trains_and_reloads_across_two_nodes(cli, slurm, here):
    shown = cli("doctor", "--rehearse", *QUICK, here, "launcher.train.nodes=2", "trainer.memory.zero_stage=3")
    assert "2 rank(s)" in shown and "Gloo sums over 2 ranks" in shown and "DeepSpeed ZeRO-3" in shown
    assert "saved and reloaded" in shown and "a test program passes" in shown
    assert shown.endswith("Ready.\n")
    # A job may still be exiting after it has answered.
    until(lambda: not doctor_jobs(), "the doctor's jobs to end", patience=60)


def test_a_rehearsal_that_fails_gives_the_remedy_and_what_it_left_untried(cli, here):
    broken = "launcher.tasks_per_node=2", "+launcher.env.GLOO_SOCKET_IFNAME=absent0"
    shown = cli.refusal("doctor", "--rehearse", *SMALL, "launcher=local", here, *broken)
    assert "sampler and trainer agree" in shown and "absent0" in shown and "`ip addr`" in shown
    assert "not tried, because of that failure: collectives, training, checkpoint, vLLM" in shown
