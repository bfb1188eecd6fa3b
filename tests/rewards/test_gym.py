"""reasoning-gym's tasks, generated and scored by the real package."""

import json
from dataclasses import replace

import pytest

from rlx import RlxError
from rlx.data.config import DatasetConfig, GymConfig
from rlx.data.gym import gym_rows
from rlx.data.table import TaskTable, export_tasks
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RewardConfig, SandboxConfig
from rlx.rewards.grader import Grader

pytestmark = pytest.mark.xdist_group("gym")

# One of each kind of trouble: tuples, eval, sympy, no answer, a crash on nonsense, and full pay for nonsense.
TASKS = "gcd rearc string_insertion countdown graph_color prime_factorization game_of_life_halting".split()  # noqa: SIM905
# One is generated whole, and one refuses a large size.
TASKS += ["acre", "word_ladder"]


def gym(subset, **sizes):
    return DatasetConfig(name="gym", kind="reasoning_gym", subset=subset, reasoning_gym=GymConfig(**sizes))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gym")
    summary = export_tasks(gym("+".join(TASKS), train_tasks=19, eval_tasks=9), None, folder)
    assert (summary.train, summary.eval, summary.overlap) == (19, 9, 0)
    return [list(TaskTable(folder / f"{name}.parquet")) for name in ("train", "eval")]


@pytest.fixture(scope="module")
def grade(tables):
    tasks = {task.row["task"]: task for task in tables[1]}
    cfg = RewardConfig(partial_credit=True, sandbox=SandboxConfig(test_seconds=1.5))
    with Grader(cfg, {}, workers=1) as grader:

        def grade(name, text, **changes):
            task = replace(tasks[name], **changes)
            return grader.grade([Attempt(task, "", text.replace("ANSWER", task.answer), [], [], False)])[0]

        yield grade


def test_mixed_tasks_take_turns_and_share_no_question(tables):
    train, evaluation = tables
    assert [task.row["task"] for task in train] == (TASKS * 3)[:19]
    assert len({task.question for task in [*train, *evaluation]}) == 28


@pytest.mark.parametrize("name", TASKS)
def test_the_stored_answer_is_correct_and_nonsense_is_not(grade, name):
    assert grade(name, "So: <answer>\nANSWER\n</answer>").correct == (name != "graph_color")
    nonsense = grade(name, "<answer>no idea</answer>")
    assert not nonsense.correct and nonsense.reward < 0.1 and nonsense.verdict != "grader_error"
    assert grade(name, "<think><answer>ANSWER</answer></think> ANSWER").verdict == "no_answer"


def test_questions_are_the_packages_own_across_its_datasets():
    from reasoning_gym import create_dataset

    whole = create_dataset("gcd", seed=1, size=400)
    rows = [row for _, row in gym_rows(gym("gcd", train_tasks=250, eval_tasks=1), "dataset", "train")]
    assert len(rows) == 250
    assert all(row["question"] == whole[int(row["id"].removeprefix("gcd/"))]["question"] for row in rows)


def test_a_near_miss_earns_only_partial_credit(grade):
    missed = grade("gcd", "<answer>1ANSWER</answer>")
    assert not missed.correct and missed.reward == (len(missed.answer) - 1) / len(missed.answer)


def test_an_answer_that_is_run_as_python_is_in_the_sandbox(grade, tmp_path):
    # The scorer runs it, and pays a little for the right letters as a list.
    assert grade("string_insertion", "<answer>list('ANSWER')</answer>").reward == 0.1
    assert not grade("string_insertion", f"<answer>open({str(tmp_path / 'x')!r}, 'w')</answer>").correct
    assert not (tmp_path / "x").exists()
    assert grade("string_insertion", "<answer>all(iter(lambda: 1, 0))</answer>").verdict == "timeout"


def test_a_broken_scorer_is_no_wrong_answer(grade):
    broken = grade("gcd", "<answer>ANSWER</answer>", row={"task": "gcd", "entry": ""})
    assert broken.verdict == "grader_error" and "scorer of gcd" in json.loads(broken.detail)["error"]


def test_a_task_must_be_named_and_exist(tmp_path):
    with pytest.raises(RlxError, match=r"dataset\.subset"):
        export_tasks(gym(None), None, tmp_path)
    with pytest.raises(RlxError, match=r"has no task 'gdc'\. It has .*gcd"):
        export_tasks(gym("gdc"), None, tmp_path)


@pytest.mark.parametrize("kind", ["countdown", "reasoning_gym"])
def test_an_answer_inside_unfinished_reasoning_earns_nothing(tables, kind):
    task = next(each for each in tables[1] if each.row["task"] != "graph_color")
    text = f"<answer>{task.answer}</answer>"
    if kind == "countdown":
        task, text = replace(task, kind=kind, givens=[1, 2], answer="3"), "<answer>1+2</answer>"
    cases = [("", f"<thinking>{text}"), ("<think>\n", text), ("<think>\n", f"</think>{text}")]
    with Grader(RewardConfig(), {}, workers=1) as grader:
        grades = grader.grade([Attempt(task, prompt, own, [], [], False) for prompt, own in cases])
    assert [grade.verdict for grade in grades] == ["no_answer", "no_answer", "passed"]
