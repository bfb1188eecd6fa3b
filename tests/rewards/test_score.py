import json
import subprocess
import sys
from pathlib import Path

import pytest
from rewards.helpers import user_reward

from rlx.cli.score import score
from rlx.errors import RlxError


def write(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture
def dataset(tmp_path):
    rows = [{"id": 11, "question": "Say a.", "answer": "a"}, {"id": 12, "question": "Say b.", "answer": "b"}]
    return ["dataset=custom", f"dataset.path='{write(tmp_path / 'tasks.jsonl', *rows)}'", "dataset.kind=text"]


def test_results_come_in_order_with_ids_as_given(tmp_path, dataset, capfd):
    rows = [
        {"id": 12, "completion": "a"},
        {"task_id": "11", "completion": "a"},
        {"ID": 11.0, "Completion": ""},
    ]
    score(write(tmp_path / "samples.jsonl", *rows), dataset)
    assert capfd.readouterr().out.splitlines() == [
        '{"id": 12, "reward": 0.0, "correct": false, "verdict": "wrong"}',
        '{"id": "11", "reward": 1.0, "correct": true, "verdict": "passed"}',
        '{"id": 11.0, "reward": 0.0, "correct": false, "verdict": "no_answer"}',
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 13, "completion": ""}, "line 2: the dataset has no row with the id 13. Its ids begin 11, 12"),
        ({"completion": ""}, "line 2: there is no value for 'id' or 'task_id'"),
        ({"id": 11, "text": ""}, "line 2: there is no value for 'completion'.*'id', 'text'"),
        ({"id": 11, "completion": ["a"]}, "line 2: the completion must be text"),
        ({"id": True, "completion": ""}, "line 2: the id must be text or a number"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_printed(tmp_path, dataset, capfd, row, message):
    with pytest.raises(RlxError, match=message):
        score(write(tmp_path / "samples.jsonl", {"id": 11, "completion": "a"}, row), dataset)
    assert capfd.readouterr().out == ""


def test_widespread_grader_errors_fail_after_the_results(tmp_path, dataset, capfd):
    samples = write(tmp_path / "samples.jsonl", {"id": 11, "completion": "a"})
    function = user_reward(tmp_path, "def reward(*_, **row): pass").function
    with pytest.raises(RlxError, match="returned None"):
        # A launch's other settings are accepted too.
        score(samples, [*dataset, "reward=python", f"reward.function='{function}'", "epochs=3"])
    assert json.loads(capfd.readouterr().out)["verdict"] == "grader_error"


def test_the_command_keeps_a_functions_prints_out_of_its_results(tmp_path, dataset):
    source = (
        "import os\nprint('loading')\ndef reward(*_, answer, **row):\n    return os.write(1, answer.encode())"
    )
    user_reward(tmp_path, source)
    write(tmp_path / "samples.jsonl", {"id": 11, "completion": "a"})
    overrides = [
        "dataset=custom",
        "dataset.path=tasks.jsonl",
        "dataset.kind=text",
        "reward.plus=[0.5*mine.py:reward]",
    ]
    command = [Path(sys.executable).with_name("rlx"), "score", "samples.jsonl", *overrides]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == {"id": 11, "reward": 1.5, "correct": True, "verdict": "passed"}
    assert "loading" in done.stderr


def test_word_answers_are_boxed_or_else_compared_whole(tmp_path, capfd):
    (tmp_path / "quiz.csv").write_text("question,answer\nCapital?,Paris\nAgent?,007\nHalf?,1/2\n")
    dataset = ["dataset=custom", f"dataset.path='{tmp_path}/quiz.csv'"]

    def run(reward, *texts):
        rows = [{"id": number, "completion": text} for number, text in enumerate(texts)]
        score(write(tmp_path / "samples.jsonl", *rows), [*dataset, f"reward={reward}"])
        out, err = capfd.readouterr()
        return [json.loads(line)["verdict"] for line in out.splitlines()], "add reward=exact" in err

    assert run("auto", r"\boxed{\text{paris}}", r"\boxed{7}", r"\boxed{0.5}") == (["passed"] * 3, False)
    assert run("auto", "Paris", "007", "1/2") == (["no_answer"] * 3, True)
    assert run("exact", "Paris", "007", "1/2") == (["passed"] * 3, False)
    assert run("exact", "paris", "7", "0.5") == (["wrong"] * 3, False)
