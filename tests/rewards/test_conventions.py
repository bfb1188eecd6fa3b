"""Functions written for TRL, verl and CoMLRL run unchanged, and a reward's parts become components."""

import json
from dataclasses import replace

import pytest
from rewards.helpers import attempt, grade_with, user_reward, with_team

from rlx.errors import RlxError
from rlx.rewards.config import RewardConfig
from rlx.rewards.conventions import Parameters, detect
from rlx.rewards.function import UserFunction
from rlx.rewards.grader import Grader, check_grader_errors
from rlx.rewards.sources import read_sources

QUESTION = [{"role": "user", "content": "What is 3 + 4?"}]


def call(function, *attempts, **settings):
    return UserFunction(function, RewardConfig(**settings))(attempts)


def rewards(grades):
    return [grade.reward for grade in grades]


def components(grade):
    return json.loads(grade.detail)["components"]


@pytest.mark.parametrize(
    ("parameters", "convention"),
    [
        ("data_source, solution_str, ground_truth, extra_info=None", "verl"),
        ("data_source, solution_str, ground_truth, extra_info, strict", "verl"),
        ("solution_str, ground_truth, method='strict', format_score=0.0", "verl"),
        ("data_source, solution_str, *rest, **more", "verl"),
        ("*, solution_str, prompt=None, **more", "verl"),
        ("data_sources, solution_strs, ground_truths, extra_infos, **more", "verl_batch"),
        ("completions, **columns", "trl"),
        ("completions, *rest, **columns", "trl"),
        ("completion_ids, **columns", "trl"),
        ("prompts, completions, answer, level, **columns", "trl"),
        ("prompts, completions, answer=None, other=None, **columns", "trl"),
        ("prompts, completions, completion_ids, missing, **columns", "trl"),
        ("prompts, completions, trainer_state=None, log_metric=None, **columns", "trl"),
        ("first, second, batch_items=None", "comlrl"),
        ("prompt, completions, prompt_ids, completion_ids, **row", "rlx"),
        ("completion, completions, solution_str", "rlx"),
        ("**everything", "rlx"),
    ],
)
def test_the_parameters_tell_the_convention(parameters, convention):
    assert detect(Parameters.of(eval(f"lambda {parameters}: 0")), ["answer", "level"]) == convention


def test_verl_gets_its_own_columns_or_else_the_answer():
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": -1, "reward": 5, "acc": False, "pred": "8"}

    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": ["7"]}, "extra_info": {"index": 3}}
    (grade,) = call(compute_score, attempt("8", answer="7", row=row))
    call(compute_score, attempt("8", answer="7", row={"reward_model": '{"ground_truth": 0}'}))
    call(compute_score, attempt("8", answer="7", row={"answer": "3 + 4\n#### 7"}))
    assert seen[0] == ("gsm8k", "8", ["7"], {"index": 3, "num_turns": 2})
    assert [truth for _, _, truth, _ in seen[1:]] == [0, "7"]
    assert (grade.reward, components(grade)) == (-1, {"reward": 5, "acc": 0})
    with pytest.raises(TypeError, match="'ground_truth' is none of"):
        call(compute_score, attempt("8"))


def test_verls_batches_and_comlrls_agents():
    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": text == truth} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    def team(first, second, batch_items=None):
        return [len(first[0]) * 10 + len(second[0]) + batch_items[0]["bonus"]]

    assert rewards(call(batch, attempt("7", answer="7"), attempt("8", answer="7"))) == [1, 0]
    assert rewards(call(team, with_team(attempt("abc", row={"bonus": 100}), aux="ab"))) == [123]


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "completion"),
    [
        ({"prompt": "Add."}, {}, "Add.", "7"),
        ({"prompt": [{"role": "user", "content": "Add."}]}, {}, [{"role": "user", "content": "Add."}], None),
        ({"question": "What is 3 + 4?"}, {}, "What is 3 + 4?", "7"),
        ({"prompt": "Add."}, {"chat_messages": True}, QUESTION, None),
        ({"prompt": QUESTION}, {"chat_messages": False}, "What is 3 + 4?", "7"),
    ],
)
def test_trl_gets_lists_in_the_form_of_the_prompt_column(row, settings, prompt, completion):
    seen = {}
    given = replace(attempt("7", messages=QUESTION, row=row | {"level": 2}), epoch=5)
    call(lambda completions, **named: seen.update(named, completions=completions) or [0], given, **settings)
    assert seen["completions"] == [completion or [{"role": "assistant", "content": "7"}]]
    assert (seen["prompts"], seen["level"], seen["completion_ids"]) == ([prompt], [2], [[3]])
    assert "prompt" not in seen and seen["trainer_state"].global_step == 5


def test_a_function_that_reads_messages_gets_them_from_a_plain_file():
    def text_of(completion):
        return completion[0]["content"]

    def forgiving(completions, **_):
        try:
            return [len(each[0]["content"]) for each in completions]
        except TypeError:
            return [0] * len(completions)

    for function in (forgiving, lambda completions, **_: [len(text_of(each)) for each in completions]):
        assert rewards(call(function, attempt(""), attempt("four"))) == [0, 4]
    # Its own error on an empty string is no request for messages.
    with pytest.raises(IndexError):
        call(lambda completions, **_: [each[0] == "A" for each in completions], attempt(""))


def test_trls_own_rewards(tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "made.py").write_text(
        "from trl.rewards import *\n"
        "overlong = get_soft_overlong_punishment(4, 2)\n"
        "repeats = get_repetition_penalty_reward(1)\n"
    )
    plus = [
        "0.5*trl.rewards:think_format_reward",
        f"{tmp_path}/made.py:overlong",
        f"{tmp_path}/made.py:repeats",
    ]
    cfg = RewardConfig(name="python", function="trl.rewards:accuracy_reward", plus=plus, deadline=120)
    texts = [r"<think>Halve it.</think>\boxed{0.5}", r"\boxed{2}"]
    right, wrong = (attempt(text, row={"solution": r"$\frac{1}{2}$"}) for text in texts)
    grades = grade_with(cfg, right, replace(wrong, completion_ids=[1, 1, 2, 2]), workers=1)
    assert [(grade.reward, grade.verdict) for grade in grades] == [(1.5, "passed"), (-1.5, "wrong")]
    expected = {"accuracy_reward": 0, "think_format_reward": 0, "overlong": -1, "repeats": -0.5}
    assert components(grades[1]) == expected


def test_a_batch_is_one_prompts_completions_less_those_that_fail(tmp_path):
    source = """
        import time
        def reward(completions, log_metric, log_extra, **_):
            values = [eval(text) for text in completions]
            log_metric("size", len(values))
            log_extra("text", completions)
            return [value / sum(values) for value in values]
    """
    texts = [(0, "1"), (1, "1"), (0, "3"), (1, "1 / 0"), (1, "4"), (2, "time.sleep(600)"), (2, "2")]
    cfg = user_reward(tmp_path, source, deadline=0.5)
    grades = grade_with(cfg, *(attempt(text, id=task) for task, text in texts), workers=1)
    assert rewards(grades) == [0.25, 0.2, 0.75, 0, 0.8, 0, 1]
    assert (grades[3].verdict, grades[5].verdict) == ("grader_error", "timeout")
    assert components(grades[0]) == {"size": 2}


def test_trls_none_leaves_a_term_out(tmp_path):
    source = """
        def reward(completions, **_): return [1 if "a" in text else None for text in completions]
        def other(completions, **_): return [2 if "b" in text else None for text in completions]
    """
    cfg = user_reward(tmp_path, source, plus=[f"{tmp_path}/mine.py:other"], correct_at=0)
    grades = grade_with(cfg, *map(attempt, ["ab", "a", "b", "c", "c"]), workers=1)
    assert rewards(grades[:3]) == [3, 1, 2]
    assert [grade.verdict for grade in grades] == ["passed", "passed", "wrong", *["grader_error"] * 2]
    assert components(grades[2]) == {"other": 2}
    check_grader_errors(grades, cfg)


@pytest.mark.parametrize("returned", [1.0, [1.0], [1.0] * 3, "11", None, [1.0, float("nan")]])
def test_a_batch_needs_a_reward_for_each(returned):
    with pytest.raises(TypeError, match="returned"):
        call(lambda completions, **_: returned, attempt("a"), attempt("b"))


def test_the_convention_is_reported_and_can_be_set_and_options_are_passed(tmp_path):
    source = "def reward(times=1, **given): return times * ('solution_str' in given)"
    cfg = user_reward(tmp_path, source, convention="verl", function_options={"times": 3})
    with Grader(cfg, read_sources(cfg)) as grader:
        assert rewards(grader.grade([attempt("")])) == [3]
        assert grader.notes[0].startswith("Reward: mine.py:reward is called as verl does")
    cfg = user_reward(tmp_path, "def reward(completion, times=1): pass", function_options={"tmes": 3})
    with pytest.raises(RlxError, match="has no option 'tmes'"):
        grade_with(cfg, attempt(""))


def test_a_dicts_numbers_and_every_term_are_components(tmp_path):
    source = """
        def reward(completion): return {"reward": 1, "length": 2, "pass@1": True, "note": "x", "gap": 1e999}
        def style(completion): return {"score": 0.5, "length": 7, "exact": 9}
    """
    plus = [f"4*{tmp_path}/mine.py:style", "10*exact"]
    (grade,) = grade_with(user_reward(tmp_path, source, plus=plus), attempt("a", answer="a"))
    assert grade.reward == 13
    assert components(grade) == {
        **{"reward": 1, "style": 0.5, "exact": 1},
        **{"length": 2, "pass_1": 1, "style.length": 7, "style.exact": 9},
    }
    with pytest.raises(TypeError, match="no 'reward' or 'score'"):
        call(lambda completion: {"accuracy": 1}, attempt(""))


def test_each_dataset_is_graded_under_its_own_reward(tmp_path):
    own = user_reward(tmp_path, "def reward(completion): return len(completion)", shift=1)
    with Grader(RewardConfig(), read_sources(own), by_dataset={"long": own}, workers=1) as grader:
        grades = grader.grade(attempt("abc", answer="abc", dataset=name) for name in ("long", None, "other"))
    assert rewards(grades) == [4, 1, 1]
