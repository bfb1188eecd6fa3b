"""rlx as it is installed from a wheel, away from the checkout, with a user's own configs."""

import json
import os
import shutil
import sys
import sysconfig
import tarfile
import venv

from harness import call, tracked, weights
from needs import ROOT


def test_a_wheel_built_from_the_sdist_runs_a_users_study(tmp_path):
    def build(kind, source):
        call([sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", tmp_path / kind], cwd=source)
        return next((tmp_path / kind).iterdir())

    with tarfile.open(build("sdist", ROOT)) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    wheel = build("wheel", next((tmp_path / "source").iterdir()))
    venv.create(tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RLX_SITE")}
    call([*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], env=env)
    # Lends the dependencies. The checkout's own link among them is not followed from here.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "examples/study", tmp_path / "mine")

    def rlx(*arguments, **variables):
        return call([tmp_path / "env/bin/rlx", *arguments], cwd=tmp_path, env=env | variables).stdout

    main_job = rlx("launch", "-m", "model=sdar,trado", "dataset=mbpp", "launcher.dry_run=true")
    assert "runs/sdar-mbpp" in main_job and "runs/trado-mbpp" in main_job

    study = ["model=mini", "dataset=capitals", "reward=spelling", "epochs=1", "launcher=local"]
    rlx("launch", "--config-dir", "mine", *study)
    (run,) = tmp_path.glob("runs/tiny-mini-capitals-grpo-*")
    assert weights(run / "final") != weights(run / "prepare/models/policy")
    assert json.loads((run / "run.json").read_text())["code"]["commit"] is None
    record, history = tracked(tmp_path / "runs")[run.name]
    assert record.data.params["tracking.experiment"] == "capitals"
    assert 0 < history["train/reward"][0][1] < 1

    (tmp_path / "answers.jsonl").write_text('{"id": 0, "completion": "Vienna"}\n')
    graded = rlx("score", "answers.jsonl", "dataset=capitals", "reward=spelling", RLX_CONFIG_DIR="mine")
    assert json.loads(graded)["verdict"] == "passed"
