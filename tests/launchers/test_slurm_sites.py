"""Clusters with limits, pre-emption and short memories; allocations; and other ways into a job."""

import json
import os
import re
import shlex
import sys

import pytest
import yaml
from cluster import completes, ended, job_field, logged, own_cluster, queue
from harness import (
    MINIMAL,
    SMALL,
    call,
    gated_reward,
    launch,
    launch_command,
    refusal,
    rlx,
    stage,
    status,
    tracked,
    until,
    weights,
)
from needs import ROOT

PREEMPTION = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=9 PreemptMode=OFF
PartitionName=scavenger Nodes=ALL PreemptMode=CANCEL"""


@pytest.fixture
def cluster_with(monkeypatch, request):
    def start(*arguments, **options):
        manager = own_cluster(*arguments, **options)
        monkeypatch.setenv("SLURM_CONF", manager.__enter__())
        request.addfinalizer(lambda: manager.__exit__(None, None, None))

    return start


def test_pre_empted_and_node_failed_jobs_come_back_a_bounded_number_of_times(cluster_with, runs, tmp_path):
    cluster_with(PREEMPTION)
    run = runs / "preempted"
    urgent = ["sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=true"]

    def grade_job():
        return stage(run, "grade", 1)["job_id"]

    (tmp_path / "hold").touch()
    launch(runs, *MINIMAL, "name=preempted", *gated_reward(tmp_path), "launcher.max_num_timeout=2")
    logged(run, job := grade_job(), "Starting grade")
    call(urgent)
    logged(run, job, "Starting grade", times=2)
    node = job_field(job, "NodeList")
    call(["scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test"])
    logged(run, job, "Starting grade", times=3)
    # It may have come back by itself.
    call(["scontrol", "update", f"NodeName={node}", "State=RESUME"], check=False)
    call(urgent)
    assert "interrupted 3 times in a row without progress" in ended(run)["cause"]

    # Where pre-emption cancels a job, the monitor submits it again.
    rlx("resume", run, "launcher.grade.partition=scavenger")
    logged(run, job := grade_job(), "Starting grade")
    call(urgent)
    until(lambda: grade_job() != job, "a new job")

    # This time the job publishes before it is cancelled. Only its dependant is lost.
    logged(run, job := grade_job(), "Starting grade")
    train = stage(run, "train", 1)["job_id"]
    call(urgent)
    logged(run, job, "Asked to stop")
    (tmp_path / "hold").unlink()
    completes(run)
    assert stage(run, "train", 1)["job_id"] != train


def test_a_big_sweep_stays_inside_the_sites_limits(cluster_with, runs):
    cluster_with("MaxArraySize=2\nMinJobAge=2\nAccountingStorageEnforce=associations,limits", accounting=True)
    user = call(["id", "--user", "--name"]).stdout.strip()
    call(["sacctmgr", "--immediate", "add", "account", "lab"])
    call(["sacctmgr", "--immediate", "add", "user", user, "account=lab", "MaxSubmitJobs=140"])
    sweep = ("-m", *SMALL, "launcher.account=lab", "rollout.shards=3", "epochs=500", "eval.tasks=0")
    assert "Launch fewer" in refusal(launch(runs, *sweep, "seed=range(47)", check=False))

    launch(runs, *sweep, "seed=range(20)", "+launcher.additional_parameters.hold=true")
    assert len(queue()) == 20 * 6
    first = next(runs.glob("tiny-*"))
    labels = sorted(label for _, label, _, _ in queue(first))
    assert labels == ["grade-1.0", "monitor-1", "prepare", "sample-1.0", "sample-1.0", "sample-1.2"]
    call(["scancel", f"--user={user}"])
    until(lambda: not queue(), "an empty queue")

    # One run goes all the way, a few jobs at a time, while Slurm forgets those that end.
    launch(runs, *sweep, "epochs=1", "name=rolling", "launcher.max_queued=6")
    most = 0
    while jobs := queue(runs / "rolling"):
        most = max(most, len(jobs))
    completes(runs / "rolling")
    assert most <= 6 and len(list(runs.glob("rolling/launches/0001/windows/*"))) == 2


def test_an_allocation_requeues_itself_at_its_time_limit(slurm, runs, tmp_path):
    run = runs / "resident"
    settings = (*MINIMAL, *gated_reward(tmp_path), "epochs=2", "checkpoint.every=2", "launcher.train.nodes=2")
    (tmp_path / "hold").touch()
    done = launch(runs, *settings, "name=resident", "launcher=allocation", "launcher.timeout_min=1")
    assert "Queues once" in done.stdout and len(queue(run)) == 3
    job = stage(run, "train", 2)["job_id"]
    logged(run, job, "Asked to stop")
    assert job_field(job, "NumNodes") == "2"
    (tmp_path / "hold").unlink()
    logged(run, job, "Requeueing job")
    until(lambda: job_field(job, "State") == "PENDING", "the requeue")
    # One restart is enough to see.
    call(["scontrol", "update", f"JobId={job}", "TimeLimit=20"], check=False)
    completes(run)
    assert stage(run, "train", 2)["job_id"] == job and tracked(runs)["resident"][0].info.status == "FINISHED"
    assert [folder.parent.name for folder in run.glob("epochs/*/state")] == ["0002"] and weights(
        run / "final"
    )


def test_the_example_script_runs_inside_its_own_job(slurm, runs, tmp_path):
    script = [
        "sbatch",
        "--wait",
        "--gpus-per-node=1",
        "--cpus-per-task=1",
        "--mem=2G",
        ROOT / "examples/own-job.sbatch",
    ]
    env = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    call([*script, *MINIMAL, f"runs_dir={runs}", "name=own"], env=env, cwd=tmp_path)
    assert status(runs / "own")["state"] == "completed"
    assert json.loads((runs / "own/launches/0001/launch.json").read_text())["launcher"] == "local"


def test_a_job_can_submit_a_graph(slurm, runs, tmp_path):
    command = shlex.join(
        ["srun", *launch_command(runs, *MINIMAL, "epochs=0", "name=nested", "launcher=slurm")]
    )
    call(["sbatch", "--wait", "--array=3", "--mem=2G", f"--wrap={command}"], cwd=tmp_path)
    completes(runs / "nested")
    assert stage(runs / "nested", "prepare", 0)["job_id"]


def test_under_hydras_own_slurm_launcher_the_run_is_local(slurm, runs):
    launch(runs, "-m", *MINIMAL, "name=stock", "hydra/launcher=submitit_slurm")
    assert {(item["state"], item["job_id"]) for item in status(runs / "stock")["stages"]} == {
        ("completed", None)
    }


def test_a_sweeper_gets_each_runs_score(slurm, runs, tmp_path):
    (tmp_path / "even.py").write_text("def reward(prompt, *rest, **row):\n    return int(prompt[0]) % 2\n")
    reward = ("reward=python", f"reward.function={tmp_path}/even.py:reward", "model.prompt.format=raw")
    optuna = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "hydra.sweeper.direction=maximize")
    sweep = (
        "-m",
        *MINIMAL,
        *reward,
        *optuna,
        "epochs=0",
        "eval.tasks=8",
        "decoding.temperature=interval(0.5,1.5)",
    )
    assert "Add launcher.wait=true" in refusal(launch(runs, *sweep, check=False))

    done = launch(runs, *sweep, "launcher.wait=true")
    (results,) = runs.glob(".sweep-*/optimization_results.yaml")
    shown = re.search(r"evaluation: dynamic ([\d.]+)%", done.stderr)
    assert 0 < yaml.safe_load(results.read_text())["best_value"] == pytest.approx(float(shown[1]) / 100)
