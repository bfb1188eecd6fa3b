"""Runs that meet signals in a container, a lost monitor, a bad exit, a copy or a failing setup."""

import os
import shutil
from pathlib import Path

import pytest
import yaml
from cluster import completes, ended, job_field, logged, queue
from harness import MINIMAL, call, gated_reward, launch, rlx, stage, status, until
from needs import need

pytestmark = pytest.mark.usefixtures("slurm")
HELD = "+launcher.additional_parameters.hold=true"


@pytest.fixture
def apptainer(tmp_path, monkeypatch):
    """The command for a compressed image, which Apptainer serves through a process of its own."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path.home()}/.cache/rlx/apptainer/bin")
    program, squash = (shutil.which(name) for name in ("apptainer", "mksquashfs"))
    need(program and squash, "needs Apptainer: run .ci/install-apptainer")
    # It borrows the machine's folders, and with them Python.
    borrowed = []
    (root := tmp_path / "image").mkdir()
    for folder in filter(Path.is_dir, Path("/").iterdir()):
        if folder.is_symlink():
            (root / folder.name).symlink_to(folder.readlink())
        else:
            (root / folder.name).mkdir()
            if folder.name not in ("proc", "sys", "dev", "var", "run") and os.access(folder, os.R_OK):
                borrowed.append(str(folder))
    call([squash, root, image := tmp_path / "image.sqfs", "-processors", "1"])
    return [program, "--silent", "exec", "--userns", "--bind", ",".join(borrowed), str(image)]


def test_a_run_in_apptainer_outlives_signals_a_cancelled_monitor_and_a_bad_exit(apptainer, runs, tmp_path):
    launcher = {"container": apptainer, "sample": {"setup": ['trap "exit 1" EXIT']}}
    (site := tmp_path / "site.yaml").write_text(yaml.safe_dump({"launcher": launcher}))
    (tmp_path / "hold").touch()
    settings = (*MINIMAL, "epochs=0", "eval.tasks=2", "name=run", *gated_reward(tmp_path))
    launch(runs, *settings, env=os.environ | {"RLX_SITE": str(site)})
    run = runs / "run"
    jobs = {label: job for job, label, _, _ in queue(run)}
    call(["scancel", jobs["monitor-1"]])
    assert "--signal=URG@300" in call(["scontrol", "write", "batch_script", jobs["prepare"], "-"]).stdout

    # The sample job publishes and then fails, so the spare monitor submits the grade job again.
    until(lambda: (tmp_path / "held").exists() or not queue(run), "the reward")
    assert queue(run), rlx("logs", run).stdout
    logged(run, jobs["monitor-1-spare"], "ended badly (FAILED)")
    grade = stage(run, "eval_grade", 0)["job_id"]

    # Slurm's own warning harms nothing. SIGUSR2 takes the container with it, and the job starts again.
    call(["scancel", "--signal=URG", grade])
    logged(run, grade, "Asked to stop")
    (tmp_path / "held").unlink()
    until((tmp_path / "held").exists, "the reward to go on")
    call(["scancel", "--signal=USR2", grade])
    logged(run, grade, "Requeueing job")
    (tmp_path / "hold").unlink()
    completes(run)
    assert not list(run.glob(f"launches/0001/logs/{jobs['prepare']}_submitted.pkl"))


def test_a_copy_has_no_part_in_the_originals_jobs_and_a_moved_run_keeps_them(runs):
    launch(runs, *MINIMAL, "name=original", HELD)
    before = queue(runs / "original")
    shutil.copytree(runs / "original", runs / "copy")
    assert status(runs / "copy")["state"] == "cancelled"
    rlx("cancel", runs / "copy", check=False)
    assert queue(runs / "original") == before

    (runs / "original").rename(runs / "moved")
    rlx("cancel", runs / "moved")
    assert before and not queue(runs / "original")


def test_a_failing_setup_line_fails_the_run_and_is_named(runs):
    launch(runs, *MINIMAL, "name=unprepared", "launcher.setup=['true','module load nope']")
    now = ended(runs / "unprepared")
    assert now["state"] == "failed" and "status 127: module load nope" in now["cause"]
    assert job_field(stage(runs / "unprepared", "prepare", 0)["job_id"], "State") == "FAILED"
