"""A judge's questions, and what its replies are worth."""

import pytest
from rewards.helpers import attempt, grade_with

from rlx.data.task import Task
from rlx.rewards.config import ProcessConfig, RewardConfig
from rlx.rewards.process import chunk_score, questions
from rlx.trajectory import Completion, Grade, Trajectory

TASK = Task(id=0, kind="math", messages=[{"role": "user", "content": "Why?"}], prefix=">", answer="42")
RIGHT, WRONG = r"\boxed{1}", r"\boxed{-1}"


def ask(text, *, correct=True, stop_reason="stop", **process):
    completion = Completion(tokens=list(text.encode()), stop_reason=stop_reason)
    grade = Grade(reward=float(correct), correct=correct, verdict="passed" if correct else "wrong")
    trajectory = Trajectory(task=0, task_id="0", sample=0, prompt_ids=[], completion=completion, grade=grade)
    cfg = RewardConfig(zero_truncated=True, process=ProcessConfig(chunk_tokens=3, **process))
    return questions(TASK, trajectory, lambda tokens: bytes(tokens).decode(), cfg)


@pytest.mark.parametrize(
    ("text", "excerpt", "expected"),
    [
        ("abcdefg", "prefix", [">abc", ">abcdef", ">abcdefg"]),
        ("abcdefg", "chunk", ["abc", "def", "g"]),
        ("abcdef", "chunk", ["abc", "def"]),
        ("a", "prefix", [">a"]),
    ],
)
def test_one_question_for_each_chunk(text, excerpt, expected):
    asked = ask(text, excerpt=excerpt)
    assert [question.split("Excerpt:\n")[1].split("\n")[0] for question in asked] == expected
    assert all(part in question for question in asked for part in ("Why?", "42", f">{text}", "marked right"))


def test_a_wrong_or_forfeited_response_is_marked_wrong():
    assert "marked wrong" in ask("a", correct=False)[0]
    assert "marked wrong" in ask("a", stop_reason="length")[0]


@pytest.mark.parametrize(
    ("replies", "if_correct", "if_wrong", "unreadable"),
    [
        ([RIGHT, "So $\\boxed { 1 }$.", f"{WRONG}? No: {RIGHT}"], 1, 1, 0),
        ([f"<think>{WRONG}</think>{RIGHT}"], 1, 1, 0),
        ([f"<think>{WRONG}? Hmm", ask("a")[0]], 1, -1, 2),
        ([WRONG] * 3, -1, -1, 0),
        ([RIGHT, RIGHT, WRONG], 1, -1, 0),
        ([WRONG, WRONG, "-1"], 1, -1, 1),
        (["", r"\boxed{10}", r"\boxed{0}", f"{RIGHT} \\boxed{{42}}", f"{RIGHT} \\boxed{{-"], 1, -1, 5),
    ],
)
def test_only_unanimous_verdicts_overrule_the_outcome(replies, if_correct, if_wrong, unreadable):
    assert chunk_score(replies, True) == (if_correct, unreadable)
    assert chunk_score(replies, False) == (if_wrong, unreadable)


def test_a_truncated_response_can_forfeit_its_reward_and_stay_correct():
    attempts = [attempt("7", answer="7", truncated=truncated) for truncated in (False, True)]
    grades = grade_with(RewardConfig(zero_truncated=True), *attempts, workers=1)
    assert [(grade.reward, grade.correct) for grade in grades] == [(1, True), (0, True)]


def test_an_echo_of_the_question_is_no_verdict_wherever_it_is_cut_off():
    (question,) = ask("a")
    assert {chunk_score([question[:end]], True) for end in range(len(question) + 1)} == {(1, 1)}
    assert chunk_score([f"{question} {WRONG}"], True) == (-1, 0)
