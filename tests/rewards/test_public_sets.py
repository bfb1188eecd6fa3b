"""The known results of the public benchmarks."""

import json
import re
from itertools import pairwise

import pytest
from needs import shared
from rewards.helpers import attempt, with_team

from rlx.data.config import DatasetConfig
from rlx.data.loading import all_tasks
from rlx.rewards.config import RewardConfig
from rlx.rewards.feedback import FeedbackConfig
from rlx.rewards.grader import Attempt, Grader


def tasks(file):
    return list(all_tasks(DatasetConfig(path=str(shared(f"data/{file}")))))


def ids_graded(grader, tasks, write, *, correct):
    grades = grader.grade([Attempt(task, "", write(task), [], [], False) for task in tasks])
    assert not [grade.detail for grade in grades if grade.verdict == "grader_error"]
    return [task.id for task, grade in zip(tasks, grades, strict=True) if grade.correct == correct]


def test_every_mbpp_reference_passes(grader):
    mbpp = tasks("mbpp.jsonl")
    assert len(mbpp) == 974
    assert ids_graded(grader, mbpp, lambda task: task.row["code"], correct=False) == []


@pytest.mark.parametrize(
    "form",
    [
        "{canonical_solution}",
        "{prompt}{canonical_solution}",
        "Here is the body:\n```python\n{canonical_solution}```\nIt returns the result.",
        "Sure!\n\n```python\n{prompt}{canonical_solution}\n```\nUse:\n```python\n{entry_point}(...)\n```",
    ],
    ids=["body", "whole", "fenced body", "fenced whole"],
)
def test_every_humaneval_reference_passes(grader, form):
    humaneval = tasks("HumanEval.jsonl.gz")
    assert len(humaneval) == 164
    assert ids_graded(grader, humaneval, lambda task: form.format(**task.row), correct=False) == []


@pytest.mark.parametrize(("file", "step"), [("HumanEval.jsonl.gz", 1), ("mbpp.jsonl", 6)])
def test_references_earn_each_level_but_teamwork_and_pass_their_last_test_alone(file, step):
    chosen = tasks(file)[::step]
    attempts = [with_team(Attempt(t, "", t.solution, [], [], False), aux="aux = abs") for t in chosen]
    feedback = FeedbackConfig(sandbox_slice=-1)
    with Grader(RewardConfig(name="code_levels", deadline=45), {}, feedback, workers=2) as grader:
        grades = grader.grade(attempts)
        told = grader.feedback(attempts, grades)
    assert [each.task.id for each, grade in zip(attempts, grades, strict=True) if grade.reward != 2.5] == []
    assert [main for _, main in told if "passed: 1 of 1" not in main] == []


def test_an_object_that_agrees_with_everything_passes_no_humaneval_task(grader):
    body = """
    class Agreeable:
        __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda self, other: True
        __sub__ = __rsub__ = __mul__ = __rmul__ = lambda self, other: 0
    return Agreeable()
"""
    assert ids_graded(grader, tasks("HumanEval.jsonl.gz"), lambda task: body, correct=True) == []


def test_every_math500_reference_passes(grader):
    math500 = tasks("math500.jsonl")
    assert len(math500) == 500
    assert ids_graded(grader, math500, lambda task: task.row["solution"], correct=False) == []


def test_math500_answers_are_told_from_their_neighbours(grader):
    answers = sorted({task.answer.removesuffix("^\\circ") for task in tasks("math500.jsonl")})
    pairs = list(pairwise(answers))
    grades = grader.grade([attempt(f"\\boxed{{{one}}}", kind="math", answer=other) for one, other in pairs])
    accepted = [pair for pair, grade in zip(pairs, grades, strict=True) if grade.verdict != "wrong"]
    assert accepted == [("15", r"15\mbox{ cm}^2")]


def test_verdicts_agree_with_the_gsm8k_labels(grader):
    attempts, labels = [], []
    lines = shared("data/gsm8k-model-solutions.jsonl").read_text().splitlines()
    for task, line in zip(tasks("gsm8k-test.jsonl"), lines, strict=True):
        for sample in json.loads(line).values():
            if isinstance(sample, dict):
                boxed = re.sub(r"A: *(.*)$", r"\\boxed{\1}", sample["solution"])
                attempts.append(Attempt(task, "", boxed, [], [], False))
                labels.append(sample["is_correct"])
    assert len(labels) == 5276
    grades = grader.grade(attempts)
    assert [grade.correct for grade in grades] == labels
    assert {grade.verdict for grade in grades} <= {"passed", "wrong", "no_answer"}
