"""What holds for any reward: the user's function, deadlines, shaping, and checks before a run."""

import json
import os
import subprocess
import sys

import pytest
from needs import ROOT
from omegaconf import OmegaConf
from rewards.helpers import attempt, grade_with, program, user_reward

from rlx.errors import RlxError
from rlx.rewards.config import NAMES, RESOURCE_KEYS, RewardConfig, SandboxConfig
from rlx.rewards.function import UserFunction
from rlx.rewards.grader import Grader, check_grader_errors, usable_cpus
from rlx.rewards.preflight import preflight
from rlx.rewards.sources import absolute, read_sources, without_paths
from rlx.trajectory import Grade

EVALUATE = "import time, numpy\ndef reward(prompt, completion, *ids, **row): return eval(completion)"


def outcomes(grades):
    return [(grade.reward, grade.correct, grade.verdict) for grade in grades]


def test_auto_follows_the_kind_of_task_and_keeps_the_order(grader):
    attempts = [
        program("f = int", asserts=["assert f() == 0"]),
        attempt(" 0e\u0301\n", answer="0\u00e9"),
        attempt("123", answer="0123"),
        attempt("23", answer="0123", prefix="01"),
        attempt(r"\boxed{0.5}", kind="math", answer="1/2"),
        attempt("", answer="1"),
        attempt("1"),
    ]
    verdicts = ["passed", "passed", "wrong", "passed", "passed", "no_answer", "grader_error"]
    assert [grade.verdict for grade in grader.grade(attempts * 3)] == verdicts * 3


def test_the_function_gets_the_documented_arguments(tmp_path, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    source = """
        import os
        def reward(prompt, completion, prompt_ids, completion_ids, **row):
            assert (prompt, completion, prompt_ids, completion_ids) == ("the prompt", "ab", [1, 2], [3])
            assert row == {"row_prompt": "p", "row_row_completion": "c", "row_completion": "r", "level": 2}
            assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} & set(os.environ)
            return row["level"]
    """
    row = {"prompt": "p", "completion": "c", "row_completion": "r", "level": 2}
    (grade,) = grade_with(user_reward(tmp_path, source), attempt("b", prefix="a", row=row))
    assert grade == Grade(reward=2, correct=True, verdict="passed")


def test_the_function_may_be_async_and_name_only_some_columns(tmp_path):
    cfg = user_reward(tmp_path, "async def reward(a, b, c, d, level): return level")
    assert grade_with(cfg, attempt("", row={"level": 0.5, "other": 1}))[0].reward == 0.5


@pytest.mark.parametrize(
    ("parameters", "received"),
    [
        ("prompt, completion, **rest", {"prompt": "the prompt", "completion": "text"}),
        ("prompt, completion, answer, level, **rest", {"answer": "7", "level": 2}),
        ("completion, answer", {"completion": "text", "answer": "7"}),
        ("completion, prompt, *_, level", {"completion": "text", "prompt": "the prompt", "level": 2}),
        ("prompt, completion, prompt_ids, level", {"prompt_ids": [1, 2], "level": 2}),
        ("prompt, completion, row_prompt, other=None", {"row_prompt": "p", "other": None}),
        ("prompt, completion, low=0.5, high=2", {"low": 0.5, "high": 2}),
        ("prompt, completion, a, b, **row", {"a": [1, 2], "b": [3]}),
        ("level, answer, a, b, row_level", {"level": "the prompt", "answer": "text", "row_level": 2}),
        ("p, c, input_ids, output_ids", {"input_ids": [1, 2], "output_ids": [3]}),
        ("prompt, completions, prompt_ids, completion_ids, **row", {"completions": "text"}),
        ("prompts, completions, a, b, **row", {"prompts": "the prompt", "completions": "text", "b": [3]}),
        ("prompts, completions, *ids, **row", {"completions": "text", "ids": ([1, 2], [3])}),
        ("question, solution_str, a, b", {"solution_str": "text", "a": [1, 2]}),
    ],
)
def test_parameters_get_what_they_name_or_else_what_their_place_holds(parameters, received):
    seen = {}
    function = eval(f"lambda {parameters}: seen.update(locals()) or 1", {"seen": seen})
    row = {"prompt": "p", "answer": "7", "level": 2, "input_ids": [9]}
    UserFunction(function, RewardConfig())([attempt("text", row=row)])
    assert {name: seen[name] for name in received} == received


def test_a_misspelt_column_is_an_error_and_not_token_ids():
    function = UserFunction(lambda prompt, completion, answer, level: 1, RewardConfig())
    with pytest.raises(TypeError, match=r"'answer' is none of .*Answer, Level"):
        function([attempt("", row={"Answer": "7", "Level": 2})])


def test_only_a_finite_number_is_a_reward(tmp_path):
    numbers = ["True", "-2", "numpy.float32(0.5)", "numpy.True_"]
    others = ["None", "float('nan')", "float('inf')", "'1'", "[1]", "1 / 0", "exit(0)"]
    grades = grade_with(user_reward(tmp_path, EVALUATE), *map(attempt, numbers + others))
    assert [grade.reward for grade in grades[:4]] == [1, -2, 0.5, 1]
    assert outcomes(grades[4:]) == [(0, False, "grader_error")] * len(others)
    assert json.loads(grades[-2].detail)["error"] == "ZeroDivisionError: division by zero (mine.py, line 2)"


def test_the_deadline_leaves_out_loading_and_queueing(tmp_path):
    cfg = user_reward(tmp_path, "import time; time.sleep(1.2)\n" + EVALUATE, deadline=1, shift=-1)
    texts = ["time.sleep(0.3) or 1"] * 5 + ["time.sleep(600)", "1"]
    passed, late = (0, True, "passed"), (-1, False, "timeout")
    assert outcomes(grade_with(cfg, *map(attempt, texts), workers=1)) == [passed] * 5 + [late, passed]


def test_the_pinned_text_runs_at_the_files_own_place(tmp_path):
    (tmp_path / "sibling.py").write_text("VALUE = 3")
    source = "import sibling\ndef reward(*_): return sibling.VALUE * __file__.endswith('mine.py')"
    cfg = user_reward(tmp_path, source)
    sources = read_sources(cfg)
    (tmp_path / "mine.py").write_text("def reward(*_): return 0")
    (tmp_path / "sibling.py").write_text("VALUE = 4")
    with Grader(cfg, sources) as grader:
        assert grader.grade([attempt("")])[0].reward == 3


def test_sum_penalty_scale_and_shift(tmp_path):
    function = user_reward(tmp_path, "def reward(prompt, text, *_): return 4 / len(text)").function
    cfg = RewardConfig(weight=2, plus=[f"-0.25*{function}"], truncation_penalty=0.5, scale=10, shift=1)
    attempts = [
        attempt(text, answer="ab", truncated=cut) for text, cut in [("ab", 0), ("ab", 1), ("a", 0), ("", 0)]
    ]
    grades = grade_with(cfg, *attempts)
    expected = [(16, True, "passed"), (11, True, "passed"), (-9, False, "wrong"), (1, False, "grader_error")]
    assert outcomes(grades) == expected
    assert json.loads(grades[0].detail)["terms"][1] == {"name": "reward", "weight": -0.25, "reward": 2}


def test_stalling_or_running_long_escapes_no_penalty(tmp_path):
    cfg = user_reward(tmp_path, EVALUATE + "\ndef cost(*_): return 2", deadline=0.5, zero_truncated=True)
    cfg.plus = [f"-1*{tmp_path}/mine.py:cost"]
    attempts = attempt("1"), attempt("0"), attempt("time.sleep(600)"), attempt("1", truncated=True)
    assert [grade.reward for grade in grade_with(cfg, *attempts, workers=1)] == [-1, -2, -2, -2]


def test_the_threshold_decides_what_is_correct(tmp_path):
    grades = grade_with(
        user_reward(tmp_path, EVALUATE, correct_at=0.5, scale=0.1), attempt("0.5"), attempt("0.4")
    )
    assert [(grade.correct, grade.verdict) for grade in grades] == [(True, "passed"), (False, "wrong")]


def test_jitter_varies_repeats_and_spares_the_users_function(tmp_path):
    attempts = [attempt(text, answer="1") for text in "0120"]
    grades = grade_with(RewardConfig(jitter=0.1), *attempts)
    extra = [grade.reward - grade.correct for grade in grades]
    assert [grade.correct for grade in grades] == [False, True, False, False]
    assert extra[0] == extra[3] and len(set(extra)) == 3 and all(0 <= value < 0.1 for value in extra)
    assert [grade.reward for grade in grade_with(user_reward(tmp_path, EVALUATE, jitter=0.1), *attempts)] == [
        0,
        1,
        2,
        0,
    ]


def test_widespread_grader_errors_fail():
    fine = Grade(reward=0, correct=False, verdict="timeout")
    error = Grade(reward=0, correct=False, verdict="grader_error", detail='{"error": "KeyError: 1"}')
    check_grader_errors([error, fine], RewardConfig())
    check_grader_errors([error] * 2 + [fine] * 18, RewardConfig())
    with pytest.raises(RlxError, match=r"3 of 20 .*KeyError: 1"):
        check_grader_errors([error] * 3 + [fine] * 17, RewardConfig())


def test_workers_keep_to_slurms_grant(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert usable_cpus() == 1
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "9999")
    assert usable_cpus() == len(os.sched_getaffinity(0))


def test_grading_imports_nothing_heavy():
    modules = "rlx.cli.score, rlx.rewards.code.grading, rlx.rewards.expert, rlx.rewards.process"
    script = f"import sys, {modules}; print({{'torch', 'sympy', 'numpy', 'datasets'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("name", NAMES)
def test_each_config_file_fits_the_schema(name):
    cfg = OmegaConf.merge(
        OmegaConf.structured(RewardConfig), OmegaConf.load(ROOT / f"conf/reward/{name}.yaml")
    )
    assert cfg.name == name
    assert all(OmegaConf.select(cfg, key, default="absent") != "absent" for key in RESOURCE_KEYS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "maths"}, "reward.name='maths'"),
        ({"name": "python"}, "FILE.py:NAME"),
        ({"function": "a.py:f"}, "reward=python"),
        ({"plus": ["half*exact"]}, "WEIGHT"),
        ({"plus": ["1*python"]}, "WEIGHT"),
        ({"deadline": 0}, "reward.deadline"),
        ({"scale": float("nan")}, "reward.scale"),
        ({"correct_at": 2}, "reward.correct_at"),
        ({"sandbox": SandboxConfig(memory_mb=1)}, "reward.sandbox.memory_mb"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(RlxError, match=message):
        RewardConfig(**settings).check("reward")


def test_paths_are_made_absolute_or_left_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = RewardConfig(name="python", function="a.py:f", plus=["2*b.py:g", "exact"])
    assert (absolute(cfg).function, absolute(cfg).plus) == (
        f"{tmp_path}/a.py:f",
        [f"2.0*{tmp_path}/b.py:g", "1.0*exact"],
    )
    assert (without_paths(cfg).function, without_paths(cfg).plus) == ("f", ["2.0*g", "1.0*exact"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read"),
        ("\ndef reward(:", "line 2, has a syntax error"),
        ("def other(): pass", "no function reward. It has: other"),
        (
            "import not_installed\ndef reward(*_): pass",
            "mine.py, line 1: .*No module named 'not_installed'",
        ),
        ("def reward(text, answer): pass", r"must take \(prompt, completion"),
        ("reward = 1", "defines no function reward"),
    ],
)
def test_a_faulty_file_is_refused_before_the_run(tmp_path, source, message):
    cfg = user_reward(tmp_path, source or "")
    if source is None:
        (tmp_path / "mine.py").unlink()
    with pytest.raises(RlxError, match=message):
        preflight(cfg, read_sources(cfg), {"math"}, {"answer"})


@pytest.mark.parametrize(
    ("name", "kind", "fields"),
    [("code", "math", {"answer"}), ("math", "stdio", {"tests"}), ("auto", "text", set())],
)
def test_a_reward_that_cannot_grade_the_tasks_is_refused(name, kind, fields):
    with pytest.raises(RlxError, match="reward needs each task's"):
        preflight(RewardConfig(name=name), {}, {kind}, fields)


def test_preflight_tries_the_sandbox_and_says_what_protects():
    assert preflight(RewardConfig(), {}, {"math"}, {"answer"}) == []
    (line,) = preflight(RewardConfig(), {}, {"function"}, {"tests"})
    assert "no network" in line and "no files but" in line
    with pytest.raises(RlxError, match="imports numpy fails in the sandbox"):
        preflight(RewardConfig(sandbox=SandboxConfig(memory_mb=64)), {}, {"function"}, {"tests"})
