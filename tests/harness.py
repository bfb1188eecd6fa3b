"""Drives rlx from outside, as a user does."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from needs import ROOT

RLX = str(Path(sys.executable).with_name("rlx"))
# The smallest real run: one shard, and no evaluation.
SMALL = ("experiment=smoke", "dataset=toy", "dataset.toy.train_tasks=64", "dataset.toy.eval_tasks=8")
MINIMAL = (*SMALL, "rollout.shards=1", "eval.tasks=0", "epochs=1")

# Blocks while the file `hold` exists, and fails while `fail` does.
GATED_REWARD = """
import time
from pathlib import Path

HERE = Path(__file__).parent

def reward(prompt, completion, prompt_ids, completion_ids, **row):
    while (HERE / "hold").exists():
        (HERE / "held").touch()
        time.sleep(0.1)
    if (HERE / "fail").exists():
        raise ValueError("told to fail")
    return sum(completion_ids) % 7 / 7
"""


def gated_reward(folder):
    (folder / "gate.py").write_text(GATED_REWARD)
    function = setting("reward.function", f"{folder}/gate.py:reward")
    # The gate is for jobs, not for the launch's own trial.
    return "reward=python", function, "reward.deadline=900", "reward.trial_rows=0"


def setting(key, value):
    """An override whose value may hold any character."""
    return f'{key}="' + str(value).replace('"', '\\"') + '"'


def launch_command(runs_dir, *overrides):
    flags = [item for item in overrides if item.startswith("-")]
    rest = [item for item in overrides if item not in flags]
    return [sys.executable, str(ROOT / "launch.py"), *flags, setting("runs_dir", runs_dir), *rest]


def call(command, check=True, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=900, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def launch(runs_dir, *overrides, **options):
    return call(launch_command(runs_dir, *overrides), **options)


def rlx(*arguments, **options):
    return call([RLX, *arguments], **options)


def refusal(done):
    """The message of a command that must have failed politely."""
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr


def status(run):
    return json.loads(rlx("status", run, "--json").stdout)


def stage(run, name, epoch):
    return next(item for item in status(run)["stages"] if (item["name"], item["epoch"]) == (name, epoch))


def until(condition, what, patience=400):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def weights(folder):
    found = {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*.safetensors")}
    assert found, f"no weights in {folder}"
    return found


def output_ids(run, pattern="epochs/*/*/**/_manifest.json"):
    # A draft's manifest may be half written.
    published = (file for file in Path(run).glob(pattern) if not file.parent.name.endswith(".draft"))
    return {file: json.loads(file.read_text())["id"] for file in published}


def processes_in(folder):
    """Live processes whose command line or environment names `folder`."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_bytes()
            if os.fsencode(folder) in command + (process / "environ").read_bytes() and command:
                found[int(process.name)] = command.replace(b"\0", b" ").decode()
        except OSError:
            continue
    return found


def workers_in(folder):
    return [pid for pid, command in processes_in(folder).items() if "-m rlx.stages.worker" in command]


def tracked(uri):
    """Every MLflow run by its directory's name: its record, and each metric's (step, value) pairs."""
    from mlflow import MlflowClient

    client = MlflowClient(uri if isinstance(uri, str) else f"sqlite:///{uri}/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert len({run.data.tags["rlx.id"] for run in runs}) == len(runs), "a run was tracked twice"
    history = client.get_metric_history
    return {
        Path(run.data.tags["rlx.directory"]).name: (
            run,
            {
                key: sorted((item.step, item.value) for item in history(run.info.run_id, key))
                for key in run.data.metrics
                # These differ from run to run.
                if not key.startswith("time/")
            },
        )
        for run in runs
    }
