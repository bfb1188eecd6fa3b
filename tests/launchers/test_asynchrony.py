"""Sampling beside training, as jobs and on resident ranks."""

import os
import signal

from cluster import completes, ended, heavy_imports, queue
from harness import MINIMAL, launch, rlx, setting, stage, tracked, until, weights, workers_in

# Stalls the grading of one run's third epoch, for as long as the file `hold` exists.
REWARD = """
import time
from pathlib import Path

def reward(prompt, completion, prompt_ids, completion_ids, **row):
    here = Path(__file__).parent
    while (here / "hold").exists() and (here / "runs/lanes/epochs/0003/sample/0000").exists():
        time.sleep(0.1)
    return sum(completion_ids) % 7 / 7
"""
# Imports are most of a short job's time. MLflow is for jobs that have news and hold no GPU.
MODELS = {"torch", "transformers"}
IMPORTS = {
    ("prepare", 0): MODELS,
    ("sample", 2): MODELS,
    ("train", 2): MODELS,
    ("grade", 1): set(),
    ("grade", 2): {"mlflow"},
}


def test_jobs_and_lanes_overlap_and_end_with_the_same_bits_after_a_kill(slurm, runs, tmp_path):
    (tmp_path / "gate.py").write_text(REWARD)
    stale = [*MINIMAL, "epochs=3", "rollout.staleness=1", "checkpoint.every=3", "reward.deadline=900"]
    stale += ["reward=python", setting("reward.function", f"{tmp_path}/gate.py:reward")]
    audited = (
        "launcher.keep_kernels=true",
        "+launcher.env.PYTHONPROFILEIMPORTTIME=1",
        "launcher.prepare.gpus_per_node=1",
    )
    launch(runs, *stale, *audited, "name=jobs")
    train, second, third = (
        stage(runs / "jobs", *key)["job_id"] for key in (("train", 1), ("sample", 2), ("sample", 3))
    )
    waits_for = {job: dependency for job, _, _, dependency in queue(runs / "jobs")}
    assert f"afterok:{train}" in waits_for[third] and f"afterok:{train}" not in waits_for.get(second, "")
    completes(runs / "jobs")
    assert {key: heavy_imports(runs / "jobs", *key) for key in IMPORTS} == IMPORTS

    # One node trains and one samples. Epoch 2 is trained while the other is stuck in epoch 3.
    (tmp_path / "hold").touch()
    resident = ("launcher=allocation", "launcher.allocation.nodes=2", "checkpoint.background=true")
    launch(runs, *stale, "name=lanes", *resident)
    for output in ("0003/sample/0000", "0002/train"):
        until((runs / "lanes/epochs" / output).exists, output)
    os.kill(max(workers_in(runs / "lanes")), signal.SIGKILL)
    assert ended(runs / "lanes")["state"] == "failed"
    (tmp_path / "hold").unlink()
    resumed = rlx("resume", runs / "lanes", "launcher=local", "launcher.tasks_per_node=2")
    assert "Epoch 1 will be trained again" in resumed.stderr

    assert weights(runs / "lanes/final") == weights(runs / "jobs/final")
    (_, lanes), (_, jobs) = (tracked(runs)[name] for name in ("lanes", "jobs"))
    assert lanes == jobs and lanes["train/staleness"] == [(1, 0), (2, 1), (3, 1)]
