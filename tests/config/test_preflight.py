"""What a launch pins and tries before the queue, and what a resume may change."""

import json
import shutil
import tempfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from rlx import plugins
from rlx.cli.sweep import carry_out
from rlx.config.compose import compose
from rlx.data.table import TaskTable
from rlx.errors import RlxError
from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.resume import resume_request
from rlx.launchers.start import create_runs
from rlx.runs.directory import Run

OWN = ("experiment=smoke", "dataset=custom", "dataset.path=q.csv", "launcher=local")
REWARD = ("reward=python", "reward.function=r.py:f")
R = "from helper import X\ndef f(prompt, completion, *ids, **row):\n    return X\ng = f\n"
RULE = "from helper import X\ndef left(block, count=1):\n    return range(min(count, len(block.tokens)))\n"


def request(*overrides):
    check_settings(cfg := compose([*OWN, *overrides]))
    return Preflight(Path(tempfile.mkdtemp(dir="."))).request(cfg)


def create(*overrides):
    made = request(*overrides)
    return Run.create(made.run.path, made.cfg, made.pins, made.tasks, "sweep")


def test_the_first_releases_commands_find_their_runs(project):
    project(r=R, s="def h(prompt, completion, *ids, **row):\n    return 0\n", helper="X = 1\n")
    names = {
        ("epochs=0",): "1e400677",
        (*REWARD, "reward.plus=[0.5*s.py:h,r.py:g]", "reward.trial_rows=0"): "a6b49dcc",
    }
    for overrides, digest in names.items():
        assert request(*overrides).run.name == f"tiny-sdar-custom-tracerl-{digest}"


def test_a_plugin_counts_by_its_text_imports_and_options_and_is_kept(project, tmp_path, caplog):
    project(rule=RULE, ask="def ask(row):\n    return row['question']\n", helper="X = 1")
    words = ("decoding.strategy=rule.py:left", "dataset.prompt=ask.py:ask")
    run = create(*words)
    assert {Path(path).name for path in run.pins.plugin_sources} == {"rule.py", "ask.py", "helper.py"}
    (moved := tmp_path / "moved").mkdir()
    for name in ("rule", "ask", "helper"):
        shutil.copy(f"{name}.py", moved)
    assert request("decoding.strategy=moved/rule.py:left", "dataset.prompt=moved/ask.py:ask").run == run
    assert request(*words, "+decoding.strategy_options.count=2").run != run
    project(helper="X = 2")
    assert request(*words).run != run

    (tmp_path / "rule.py").unlink()
    resumed = resume_request(run, [])
    assert "helper.py has changed" in caplog.text
    rule = plugins.load("rule", resumed.cfg.decoding.strategy, sources=resumed.pins.plugin_sources)
    assert rule.function.__globals__["X"] == 1
    with pytest.raises(RlxError, match=r"other settings:\n  decoding\.strategy"):
        resume_request(run, ["decoding.strategy=moved/rule.py:left"])


@pytest.mark.parametrize(
    ("override", "body", "message"),
    [
        ("trainer.advantage", "def f(group):\n    return [0.0]", r"line 1\) returned 1 advantages"),
        ("trainer.masking", "def f(response):\n    return []", r"line 1\) takes \(response\)"),
        ("trainer.loss", "def f(batch):\n    return batch.advantages", r"line 1\) .* no gradient"),
        (
            "environment.factory",
            "class f:\n    def reset(self, row, seed):\n        1 / 0\n    step = id",
            "line 3",
        ),
        ("decoding.strategy", "def f(block):\n    return []", r"line 1\) committed nothing"),
        ("+eval.variants.own.strategy", "def f(block):\n    return 1 / 0", "line 2: ZeroDivisionError"),
    ],
)
def test_a_faulty_plugin_is_refused_with_its_line(project, override, body, message):
    project(mine=body)
    with pytest.raises(RlxError, match=rf"mine\.py, {message}"):
        request(f"{override}=mine.py:f", *["environment=python"] * override.startswith("environment"))


def test_a_reward_is_tried_on_the_real_prompt_before_it_is_refused(project, caplog):
    caplog.set_level("INFO", "rlx")
    project(r="def f(prompt, completion, *ids, **row):\n    return prompt.index('<|im_end|>')")
    request(*REWARD)
    assert "r.py:f is called" in caplog.text
    project(r="def f(prompt, completion, *ids, **row):\n    return row['typo']")
    with pytest.raises(RlxError, match=r"KeyError: 'typo' \(r\.py, line 2\)"):
        request(
            "+dataset@datasets.more=toy",
            "datasets.more.toy.train_tasks=9",
            "+reward@rewards.more=python",
            "rewards.more.function=r.py:f",
        )


def test_a_checker_is_tried_before_a_run_is_made(project, tmp_path):
    project(checker="def check(input, expected, output):\n    return undefined")
    rows = [{"question": f"Print {n}.", "test_input": [""], "test_output": [str(n)]} for n in range(4)]
    (tmp_path / "code.json").write_text(json.dumps(rows))
    with pytest.raises(RlxError, match="The reward failed on"):
        request("dataset.path=code.json", "reward.checker=checker.py:check")


def test_a_reward_changes_only_when_a_resume_is_told_to(project, tmp_path, caplog):
    project(r=R, helper="X = 1")
    run = create(*REWARD, "reward.trial_rows=0")
    project(helper="X = 0.5")
    (moved := tmp_path / "moved").mkdir()
    shutil.copy("r.py", moved), shutil.copy("helper.py", moved)
    again = request("reward=python", "reward.function=moved/r.py:f")
    assert again.run == run and again.pins.reward_sources[str(moved / "helper.py")] == "X = 1"
    assert "--update-reward" in caplog.text
    assert resume_request(run, []).pins == run.pins

    mended = resume_request(run, ["reward.deadline=60"], update_reward=True)
    assert mended.mends_reward and mended.pins.reward_sources[str(tmp_path / "helper.py")] == "X = 0.5"
    for override, told, message in [
        ("reward.function=moved/r.py:g", False, "Add --update-reward"),
        ("reward.deadline=60", False, "use `rlx resume RUN --update-reward`"),
        ("seed=1", True, "other settings:\n  seed"),
        ("reward.process.verdicts=1", True, "other settings"),
        ("reward.function=r.py:nope", True, "defines no function nope"),
    ]:
        with pytest.raises(RlxError, match=message):
            resume_request(run, [override], told)


def test_a_benchmark_that_was_evaluated_whole_is_not_trained_on(project):
    run = create("epochs=0")
    assert run.pins.data["eval"] == 20
    for extend in (lambda: request("epochs=1"), lambda: resume_request(run, ["epochs=1"])):
        with pytest.raises(RlxError, match=r"evaluated on every row.*name=NAME"):
            extend()
    assert request("epochs=1", "name=trained").pins.data["eval"] < 20


def test_a_stored_benchmark_keeps_its_held_out_part(project):
    # As the first release stored it: a part held out, and no word of `evaluated_whole`.
    asked, divided = request("epochs=0"), request("epochs=1")
    data = {key: value for key, value in divided.pins.data.items() if key != "evaluated_whole"}
    run = Run.create(asked.run.path, asked.cfg, replace(asked.pins, data=data), divided.tasks, "sweep")
    for again in (request("epochs=0"), request("epochs=1"), resume_request(run, ["epochs=1"])):
        create_runs([again], "sweep")
        assert again.run == run
        assert again.run.pins.data["eval"] == len(TaskTable(run.tasks("eval"))) == 2


def test_a_run_that_has_saved_a_secret_resumes_but_takes_no_new_one(project, caplog):
    made = request()
    made.cfg.launcher.setup = ["export hf_token=made-up"]
    run = Run.create(made.run.path, made.cfg, made.pins, made.tasks, "sweep")
    assert resume_request(run, []).cfg.launcher.setup == made.cfg.launcher.setup
    assert "launcher.setup holds a secret" in caplog.text and "made-up" not in caplog.text
    with pytest.raises(RlxError, match="would be saved"):
        resume_request(run, ["launcher.setup=['export db_pass=another']"])


def test_a_judges_endpoint_is_tried_before_a_run_is_made(project):
    class Refuses(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        Thread(target=server.handle_request, daemon=True).start()
        judge = (f"judge.url=http://127.0.0.1:{server.server_port}/v1", "judge.served_model=mine")
        with pytest.raises(RlxError, match="404"):
            carry_out([request("trainer=tracerl_value", "reward=process", *judge)])
    assert not Path("runs").exists()
