"""The graph as chained jobs, on a real Slurm."""

import os
import shutil
import signal
import sys

import pytest
import yaml
from cluster import completes, ended, heavy_imports, job_field, logged, queue, shims
from harness import (
    MINIMAL,
    call,
    gated_reward,
    launch,
    output_ids,
    processes_in,
    refusal,
    rlx,
    setting,
    stage,
    status,
    tracked,
    until,
    weights,
    workers_in,
)
from needs import ROOT, shared
from safetensors.numpy import load_file

pytestmark = pytest.mark.usefixtures("slurm")


def test_the_main_job(tmp_path):
    data = f"dataset.path={shared('data/mbpp.jsonl')}"
    done = launch(tmp_path, "-m", "model=sdar,trado", "dataset=mbpp", data, "experiment=smoke")
    runs = sorted(tmp_path.glob("tiny-*"))
    assert len(runs) == 2 and done.stdout.count("Queues 10 times") == 2
    assert not [command for command in processes_in(tmp_path).values() if "launch.py" in command]
    for run in runs:
        jobs = {(item["name"], item["epoch"]): item["job_id"] for item in status(run)["stages"]}
        assert str(run) in done.stdout and f"train-2 {jobs['train', 2]}" in done.stdout
        waits_for = {job: dependency for job, _, _, dependency in queue(run)}
        assert f"afterok:{jobs['train', 1]}" in waits_for[f"{jobs['sample', 2]}_1"]
        assert f"afterok:{jobs['sample', 2]}" in waits_for[f"{jobs['grade', 2]}_1"]
        assert f"afterok:{jobs['grade', 2]}" in waits_for[jobs["train", 2]]
        assert "already active" in refusal(rlx("resume", run, check=False))

    for run in runs:
        completes(run)
        assert weights(run / "final") != weights(run / "prepare/models/policy")
        record, history = tracked(tmp_path)[run.name]
        assert record.info.status == "FINISHED"
        assert [step for step, value in history["train/grad_norm"] if value > 0] == [1, 2]
        assert [step for step, _ in history["eval/static/accuracy"]] == [0, 1, 2]
    assert len({record.info.experiment_id for record, _ in tracked(tmp_path).values()}) == 1


def test_failures_stop_the_graph_and_resumes_go_on_with_fresh_code(runs, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "src/rlx", checkout / "src/rlx")
    shutil.copytree(ROOT / "conf", checkout / "conf")
    env = os.environ | {"PYTHONPATH": str(checkout / "src")}
    run, source = runs / "failing", checkout / "src/rlx/stages/grade.py"

    def assert_failed(cause):
        now = ended(run)
        assert now["state"] == "failed" and "grade of epoch 1" in now["cause"] and cause in now["cause"]
        assert [item["state"] for item in now["stages"]] == ["completed", "completed", "failed", "cancelled"]
        assert cause in rlx("logs", run).stdout
        assert tracked(runs)["failing"][0].info.status == "FAILED"

    # A stage raises. The edit comes after the submission, so the jobs do not see it.
    (tmp_path / "fail").touch()
    # A job that holds a GPU leaves it to the monitor to tell MLflow.
    launch(runs, *MINIMAL, "name=failing", "launcher.grade.gpus_per_node=1", *gated_reward(tmp_path), env=env)
    source.write_text(source.read_text() + "\nlog.warning('the edited code runs')\n")
    assert_failed("told to fail")
    assert "edited code" not in rlx("logs", run).stdout
    assert [log for log in run.glob("launches/*/logs/*log.out") if "The run failed" in log.read_text()][1:]
    assert [job_field(stage(run, name, 1)["job_id"], "State") for name in ("grade", "train")] == [
        "FAILED",
        "CANCELLED",
    ]
    (tmp_path / "fail").unlink()
    sampled = output_ids(run)

    # The whole job dies, with no last word.
    (tmp_path / "hold").touch()
    assert "changed code" in rlx("resume", run, env=env).stderr
    until((tmp_path / "held").exists, "the reward")
    for pid, command in processes_in(run).items():
        if command.startswith(sys.executable) and "submitit" in command:
            os.kill(pid, signal.SIGKILL)
    assert_failed("without a result or a last word")
    assert "the edited code runs" in rlx("logs", run).stdout

    (tmp_path / "held").unlink()
    rlx("resume", run)
    until((tmp_path / "held").exists, "the reward")
    rlx("cancel", run)
    assert not queue(run) and not processes_in(run)
    assert (status(run)["state"], tracked(runs)["failing"][0].info.status) == ("cancelled", "KILLED")

    (tmp_path / "hold").unlink()
    rlx("resume", run, "launcher=local")
    assert status(run)["state"] == "completed" and sampled.items() <= output_ids(run).items()


def test_warned_and_killed_jobs_keep_their_progress(runs, local_weights):
    run, settings = runs / "warned", ("rollout.save_every=8",)
    launch(runs, *MINIMAL, "name=warned", *settings)
    sample, train = (stage(run, name, 1)["job_id"] for name in ("sample", "train"))
    for job in (sample, train):
        logged(run, job, "Starting ", times=2)
        call(["scancel", "--signal=USR2", job])
        logged(run, job, "Requeueing job")
    logged(run, train, "Starting train", times=2)
    os.kill(*workers_in(run), signal.SIGKILL)
    assert "SIGKILL" in ended(run)["cause"]
    logged(run, train, "Saved progress")
    assert (run / f"launches/0001/logs/{sample}_0_log.out").read_text().count("Sampled 8 completions") == 2
    rlx("resume", run)
    completes(run)
    assert weights(run / "final") == local_weights(*settings)


def test_zero_3_on_two_nodes_agrees_with_one_process_and_one_failed_rank_ends_the_job(runs, local_weights):
    run = runs / "nodes"
    # An epsilon that keeps Adam from magnifying rounding errors to the size of a step.
    settings = ("trainer.adam_epsilon=1e-3", "trainer.lr=1e-2")
    launch(runs, *MINIMAL, "name=nodes", *settings, "launcher.train.nodes=2", "trainer.memory.zero_stage=3")
    train = stage(run, "train", 1)["job_id"]
    logged(run, train, "Starting train")
    assert job_field(train, "NumNodes") == "2"
    os.kill(until(lambda: workers_in(run)[1:], "both ranks")[0], signal.SIGKILL)
    assert "SIGKILL" in ended(run)["cause"] and job_field(train, "State") == "FAILED" and not workers_in(run)

    rlx("resume", run, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    completes(run)
    assert heavy_imports(run, "train", 1) == {"torch", "transformers", "deepspeed"}
    local_weights(*settings)
    start, alone, spread = (
        load_file(folder / "model.safetensors")
        for folder in (run / "prepare/models/policy", runs / "reference/final", run / "final")
    )
    assert max(abs(alone[name] - start[name]).max() for name in start) > 1e-3
    assert max(abs(alone[name] - spread[name]).max() for name in start) < 1e-6


def test_site_settings_with_awkward_text_reach_the_stages(tmp_path, empty_store):
    (runs := tmp_path / 'it\'s my "runs" $HOME').mkdir()
    (runs / "mlflow.db").write_bytes(empty_store)
    awkward = "two words, 'single' \"double\" $(touch injected) ${HOME}"
    # Like a container, it hides Slurm's commands.
    (container := runs / "my container").write_text(
        '#!/bin/bash\nprintf "%s|" "$1" "$NOTE" "$FROM_SETUP" "$API_KEY" >>"$RECORD"\n'
        'shift\nPATH=/nowhere exec "$@"\n'
    )
    container.chmod(0o755)
    launcher = {
        "comment": awkward,
        "setup": ['export FROM_SETUP="a ${USER:+}b"'],
        "env": {"NOTE": awkward, "API_KEY": "s3cret", "RECORD": str(tmp_path / "record")},
        "container": [str(container), awkward],
    }
    (site := tmp_path / "site.yaml").write_text(yaml.safe_dump({"launcher": launcher}))
    env = os.environ | {"RLX_SITE": str(site)}
    launch(runs, *MINIMAL, setting("name", "my run's"), "epochs=0", env=env, cwd=tmp_path)
    run = runs / "my run's"
    assert job_field(stage(run, "prepare", 0)["job_id"], "Comment") == awkward
    completes(run)
    assert (tmp_path / "record").read_text() == f"{awkward}|{awkward}|a b|s3cret|"
    assert not (tmp_path / "injected").exists()
    assert not [file for file in runs.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]


def test_a_refused_submission_leaves_no_orphans(runs):
    unchecked = "launcher.refuse_unfit=false"
    sweep = ("-m", "launcher.train.partition=main,absent,later", "name='refused-${launcher.train.partition}'")
    assert "nvalid partition" in refusal(launch(runs, *MINIMAL, *sweep, unchecked, check=False))
    for run in (runs / "refused-main", runs / "refused-absent", runs / "refused-later"):
        assert not queue(run) and status(run)["state"] == "cancelled"


def test_a_busy_controller_is_retried_without_a_duplicate(runs, tmp_path):
    # The second submission is accepted, but its answer is lost.
    lost_answer = """[[ $* == *--test-only* ]] && exec $real "$@"
    echo >>"$0.calls"
    if [[ $(wc -l <"$0.calls") == 2 ]]; then
        $real "$@"; echo 'Socket timed out on send/recv operation' >&2; exit 1
    fi"""
    held = "+launcher.additional_parameters.hold=true"
    done = launch(runs, *MINIMAL, "name=busy", held, env=shims(tmp_path / "bin", sbatch=lost_answer))
    assert "busy" in done.stderr
    assert sorted(label for _, label, _, _ in queue(runs / "busy")) == [
        "grade-1",
        "monitor-1",
        "monitor-1-spare",
        "prepare",
        "sample-1",
        "train-1",
    ]
    assert status(runs / "busy")["state"] == "pending"

    # Someone cancels them all behind rlx's back.
    call(["scancel", *(job for job, *_ in queue(runs / "busy"))])
    assert ended(runs / "busy")["state"] == "failed"


def test_a_job_that_starts_without_its_parents_work_says_so(runs):
    """As when Slurm has forgotten a failed parent, and counts the dependency as satisfied."""
    held = ("+launcher.prepare.additional_parameters.hold=true", "launcher.filesystem_wait_s=0")
    launch(runs, *MINIMAL, "name=early", *held)
    call(["scontrol", "update", f"JobId={stage(runs / 'early', 'grade', 1)['job_id']}", "Dependency="])
    assert "sample/0000 is missing" in ended(runs / "early")["cause"]


def test_where_compute_nodes_may_not_submit(runs, tmp_path):
    forbidden = (
        "if [[ $SLURMD_NODENAME || $ON_A_NODE ]]; then echo 'Access/permission denied' >&2; exit 1; fi"
    )
    env = shims(tmp_path / "bin", sbatch=forbidden)
    run, small = runs / "stranded", ("launcher.max_queued=4", "launcher.setup=['export ON_A_NODE=1']")
    launch(runs, *MINIMAL, "name=stranded", *small, "epochs=0", "eval.tasks=2", env=env)
    assert ended(run)["state"] == "failed"
    shown = rlx("status", run).stdout
    assert "could not be submitted from a compute node" in shown and "launcher.wait=true" in shown

    done = rlx("resume", run, "launcher.wait=true", "epochs=1", "launcher.max_queued=6", env=env)
    assert "submitted from here" in done.stderr and "epoch 1/1  evaluation" in done.stderr
    assert status(run)["state"] == "completed" and tracked(runs)["stranded"][0].info.status == "FINISHED"
