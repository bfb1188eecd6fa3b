"""Kills from outside never become rewards, and nothing outlives the grader's process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from needs import ROOT
from rewards.helpers import attempt, descendants, eventually, grade_with, user_reward

from rlx.rewards.stopwatch import has_ended

STAGE = """
import signal, sys
from rewards.helpers import *
for number in (signal.SIGTERM, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
code = "import os, time\\nopen('waiting', 'w')\\n"
code += "while not os.path.exists('go'): time.sleep(0.01)\\nprint(1)\\nf = int"
tests = {"asserts": ["assert f(1) == 1"]} if sys.argv[1] == "function" else {"inputs": [""], "outputs": ["1"]}
print(grade_with(RewardConfig(), program(code, **tests))[0].verdict)
"""


class Stage:
    """A process that grades one program, which waits until it is told to go on."""

    def __init__(self, process, folder):
        self.process, self._folder = process, folder

    def await_program(self):
        marker = eventually(lambda: next(self._folder.glob("rlx-*/scratch/waiting"), None))
        marker.unlink()
        self._scratch = marker.parent
        (worker,), (spawner,), (program, *checker) = descendants(self.process.pid)
        return {
            "worker": worker,
            "spawner": spawner,
            "program": program,
            "checker": next(iter(checker), program),
        }

    def verdict(self, *, release=True):
        if release:
            (self._scratch / "go").touch()
        return self.process.communicate(timeout=120)[0].strip()


@contextmanager
def stage(folder, script, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "TMPDIR": str(folder)}
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Stage(process, folder)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("form", "victim"),
    [
        *(("function", name) for name in ("worker", "spawner", "program", "checker")),
        ("stdio", "program"),
        ("stdio", "spawner"),
    ],
)
def test_a_kill_from_outside_is_run_again(tmp_path, form, victim):
    with stage(tmp_path, STAGE, form) as running:
        os.kill(running.await_program()[victim], signal.SIGKILL)
        running.await_program()
        assert running.verdict() == "passed"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("victim", "verdict"), [("program", "error"), ("worker", "grader_error")])
def test_a_second_kill_decides(tmp_path, victim, verdict):
    with stage(tmp_path, STAGE, "function") as running:
        for _ in range(2):
            os.kill(running.await_program()[victim], signal.SIGKILL)
        assert running.verdict(release=False) == verdict


def test_slurms_warnings_stay_ignored(tmp_path):
    with stage(tmp_path, STAGE, "function") as running:
        pids = running.await_program().values()
        for pid in pids:
            status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
            for number in (signal.SIGTERM, signal.SIGUSR2):
                assert int(status["SigIgn"], 16) >> (number - 1) & 1
                os.kill(pid, number)
        assert running.verdict() == "passed"


def test_nothing_survives_the_stage(tmp_path):
    with stage(tmp_path, STAGE, "function") as running:
        pids = running.await_program().values()
        running.process.kill()
        assert eventually(lambda: all(map(has_ended, pids)))


def test_a_users_subprocess_does_not_survive_the_stage(tmp_path):
    cfg = user_reward(tmp_path, "import subprocess\ndef reward(*_, **row): subprocess.run(['sleep', '300'])")
    script = "from rewards.helpers import *\n"
    script += f"grade_with(RewardConfig(name='python', function={cfg.function!r}), attempt(''))"
    with stage(tmp_path, script) as running:
        (sleeper,) = eventually(lambda: descendants(running.process.pid)[1:])[0]
        running.process.kill()
        assert eventually(lambda: has_ended(sleeper))


def test_a_function_that_always_kills_its_worker_is_a_grader_error(tmp_path):
    cfg = user_reward(tmp_path, "import os\ndef reward(prompt, text, *_): return int(text) or os._exit(7)")
    grades = grade_with(cfg, attempt("0"), attempt("1"), workers=1)
    assert [grade.verdict for grade in grades] == ["grader_error", "passed"]
    assert "exit status 7" in json.loads(grades[0].detail)["error"]
