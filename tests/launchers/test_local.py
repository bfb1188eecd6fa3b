"""Whole runs on this machine, through the command line."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
import yaml
from fabricate import new_launch
from harness import (
    MINIMAL,
    RLX,
    SMALL,
    call,
    gated_reward,
    launch,
    launch_command,
    output_ids,
    processes_in,
    refusal,
    rlx,
    stage,
    status,
    tracked,
    until,
    weights,
    workers_in,
)

LOCAL = ("launcher=local", "name=run")


def background(runs, *overrides):
    return subprocess.Popen(
        launch_command(runs, *overrides), stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def test_a_run_from_launch_to_extension(runs):
    secret = ("+launcher.env.HF_TOKEN=s3cret",)
    command = (*SMALL, "model=smollm", "launcher=local", *secret)
    done = launch(runs, "-m", *command)
    (run,) = runs.glob("tiny-smollm-toy-grpo-*")
    assert "epoch 2/2  reward" in done.stderr and "after (epoch 2)" in done.stdout and "rlx ui" in done.stdout
    assert json.loads((run / "run.json").read_text())["format_version"] == 1
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["name"] == "grpo"
    assert {item["state"] for item in status(run)["stages"]} == {status(run)["state"]} == {"completed"}
    assert len(pq.read_table(run / "epochs/0002/grade")["reward"]) == 16
    assert not [file for file in runs.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]

    record, history = tracked(runs)[run.name]
    assert (record.info.status, record.data.params["rollout.tasks"]) == ("FINISHED", "4")
    for name in ("reward", "accuracy", "loss", "grad_norm", "logprob_gap"):
        assert [step for step, _ in history[f"train/{name}"]] == [1, 2]
    assert [step for step, _ in history["eval/greedy/accuracy"]] == [0, 1, 2]

    before, second_epoch = output_ids(run, "**/_manifest.json"), weights(run / "final")
    assert "finished" in launch(runs, *command).stderr
    assert output_ids(run, "**/_manifest.json") == before
    changed = refusal(launch(runs, *command, f"name={run.name}", "trainer.lr=0.5", check=False))
    assert "trainer.lr: 0.0001 -> 0.5" in changed
    assert "seed: 0 -> 1" in refusal(rlx("resume", run, "seed=1", check=False))

    rlx("resume", run, "epochs=3")
    assert weights(run / "final") == weights(run / "epochs/0003/weights") != second_epoch
    assert [step for step, _ in tracked(runs)[run.name][1]["train/loss"]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.group_size=4,1"], "[rollout.group_size=1]"),
        (["seed=0,1", "rolout.tasks=4"], "Did you mean rollout.tasks?"),
        (["model.path=null,/no/such/model"], "/no/such/model does not exist"),
        (["dataset=custom", "dataset.path=absent.csv"], "absent.csv does not exist"),
        (["model=sdar,smollm", "trainer=tracerl"], "Use trainer=grpo"),
        (["model=sdar,absent", "+launcher.env.HF_TOKEN=s3cret"], "Could not find 'model/absent'"),
        (["name='a:b'"], "because of its ':'"),
        (["epochs=1,2"], "would share"),
        (["tracking.uri=file:///somewhere"], "is no tracking URI"),
    ],
)
def test_one_bad_run_stops_the_whole_sweep(tmp_path, overrides, message):
    assert message in refusal(launch(tmp_path, "-m", *SMALL, "launcher=local", *overrides, check=False))
    assert not list(tmp_path.iterdir())


def test_a_dry_run_of_the_real_experiment_needs_no_download(tmp_path):
    sweep = ("-m", "model=sdar,trado", "dataset=mbpp", "launcher=slurm", "launcher.dry_run=true")
    shown = launch(
        tmp_path, *sweep, "launcher.train.nodes=4", env=os.environ | {"HF_HUB_OFFLINE": "1"}
    ).stdout
    assert shown.count("--nodes=4 --ntasks-per-node=8 --gpus-per-node=8") == 2
    assert "grade of epoch 1" in shown and "Queues" in shown
    assert not list(tmp_path.iterdir())


def test_quick_commands_import_nothing_heavy(tmp_path):
    run = new_launch(tmp_path / "run").run.path
    discovery = "from hydra.core.plugins import Plugins; Plugins.instance()"
    commands = [["-c", discovery], [RLX, "launch", "--help"], [RLX, "--help"], [RLX, "status", run]]
    for command in (*commands, ["-c", "import rlx.stages.grade, rlx.stages.walk, rlx.launchers.monitor"]):
        report = call([sys.executable, "-X", "importtime", *command]).stderr
        imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
        assert "json" in imported or "argparse" in imported
        assert not imported & {"torch", "transformers", "mlflow", "deepspeed", "datasets"}, command


def test_failure_cancelling_and_ctrl_c_leave_a_run_that_continues(runs, tmp_path):
    run, command = runs / "run", (*MINIMAL, *LOCAL, *gated_reward(tmp_path))
    (tmp_path / "fail").touch()
    assert "failed in grade of epoch 1" in refusal(launch(runs, *command, check=False))
    assert (status(run)["state"], stage(run, "grade", 1)["state"]) == ("failed", "failed")
    assert "told to fail" in rlx("status", run).stdout and "told to fail" in rlx("logs", run).stdout
    assert tracked(runs)["run"][0].info.status == "FAILED"
    (tmp_path / "fail").unlink()

    (tmp_path / "hold").touch()
    for stop in (lambda _: rlx("cancel", run), lambda process: os.killpg(process.pid, signal.SIGINT)):
        (tmp_path / "held").unlink(missing_ok=True)
        process = background(runs, *command)
        until((tmp_path / "held").exists, "the reward")
        assert stage(run, "grade", 1)["state"] == "running"
        assert "already active" in refusal(rlx("resume", run, check=False))
        stop(process)
        assert "Traceback" not in process.communicate()[1] and process.returncode != 0
        until(lambda: not processes_in(tmp_path), "the run's processes to end", patience=10)
        assert (status(run)["state"], tracked(runs)["run"][0].info.status) == ("cancelled", "KILLED")

    # SIGTERM lets the stage end, and says by its status that a restart will go on.
    (tmp_path / "held").unlink()
    process = background(runs, *command)
    until((tmp_path / "held").exists, "the reward")
    process.terminate()
    assert any("Asked to stop" in line for line in process.stderr)
    time.sleep(0.5)
    (tmp_path / "hold").unlink()
    assert process.wait() == 75 and stage(run, "grade", 1)["state"] == "completed"

    rlx("resume", run)
    assert (status(run)["state"], tracked(runs)["run"][0].info.status) == ("completed", "FINISHED")


def test_real_kills_change_nothing(runs, local_weights):
    settings = (
        "epochs=12",
        "checkpoint.every=2",
        "eval.tasks=2",
        "eval.every=6",
        "decoding.max_new_tokens=4",
    )
    run, rng, kills = runs / "run", random.Random(0), 0
    while True:
        made = set(output_ids(run).values())
        process = background(runs, *MINIMAL, *LOCAL, *settings)
        # At a random moment after some progress, so that the test ends.
        wanted = rng.randint(6, 24)
        while process.poll() is None and len(set(_ids(run)) - made) < wanted:
            time.sleep(0.005)
        time.sleep(rng.random() * 0.05)
        if process.poll() is not None:
            break
        kills += 1
        for victim in workers_in(run) if kills % 2 else [process.pid]:
            with suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
        process.communicate()
        until(lambda: not workers_in(run), "the orphaned rank to end", patience=10)
    print(f"{kills} kills")
    assert kills >= 2 and process.returncode == 0, process.stderr.read()
    assert weights(run / "final") == local_weights(*settings)
    assert tracked(runs)["run"][1] == tracked(runs)["reference"][1]


def _ids(run):
    try:
        return output_ids(run).values()
    except FileNotFoundError:
        return []


def test_every_gpu_gets_a_rank_and_a_run_resumes_on_fewer(runs):
    """The GPUs are only named, so the ranks work on the CPU."""
    run = runs / "run"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1"}
    launch(runs, *MINIMAL, *LOCAL, "launcher.gpus_per_node=1", "trainer.memory.zero_stage=3", env=env)
    logs = sorted(run.glob("launches/0001/logs/*"))
    assert ["Sampled 8 completions" in log.read_text() for log in logs] == [True, True]
    rlx("resume", run, "epochs=2", "launcher.gpus_per_node=0")
    assert len(list(run.glob("launches/0002/logs/*"))) == 1 and status(run)["state"] == "completed"


def test_an_unreachable_tracking_server_does_not_stop_training(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        uri = f"http://me:s3cret@127.0.0.1:{refusing.getsockname()[1]}"
        done = launch(tmp_path, "-m", *MINIMAL, *LOCAL, f"tracking.uri='{uri}'")
    assert status(tmp_path / "run")["state"] == "completed" and "MLflow is behind" in done.stdout
    assert "s3cret" not in done.stdout + done.stderr
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
