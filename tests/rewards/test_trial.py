"""A reward that cannot work is found out early: before the queue, by `rlx check`, or by its time-outs."""

import pytest
from rewards.helpers import attempt, grade_with, program, user_reward

from rlx.data.task import CodeTests, Task
from rlx.errors import RlxError
from rlx.rewards.config import RewardConfig, SandboxConfig
from rlx.rewards.grader import check_timeouts
from rlx.rewards.sources import read_sources
from rlx.rewards.trial import audit_reward, try_reward
from rlx.trajectory import Grade

SUMS = [Task(id=n, kind="math", messages=[], answer=str(n), row={"answer": str(n)}) for n in (11, 12, 13)]


def tried(folder, source, trial=try_reward, **options):
    cfg = user_reward(folder, source, deadline=0.3, workers=1)
    return trial(cfg, read_sources(cfg), SUMS, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward(completion, **row): return row['level']", r"KeyError: 'level' \(mine.py, line 1\)"),
        ("def reward(completions, solution, **_): pass", "'solution' is none of answer"),
        ("def reward(completion): return 'good'", "not a finite number"),
        ("def reward(completion):\n    while True: pass", "timed out on 6 of 6"),
    ],
)
def test_a_function_that_cannot_grade_is_refused(tmp_path, source, message):
    with pytest.raises(RlxError, match=message + r".*trial_rows=0"):
        tried(tmp_path, source)


def test_a_function_that_fails_now_and_then_gets_a_warning(tmp_path):
    source = (
        "def reward(p, c, p_ids, c_ids, team, answer): return c_ids[-1] / (answer in team[0]['completion'])"
    )
    convention, warning = tried(tmp_path, source, agents=["aux", "main"])
    assert "as rlx and AReaL do" in convention
    assert warning.startswith("Warning: The reward failed on 3 of 6 trial answers (rows 11, 12, 13)")


@pytest.mark.parametrize(
    ("value", "problems"),
    [
        ("answer in completion", []),
        ("0.1 + (answer in completion)", []),
        ("1", ["an empty answer is correct", "a wrong answer is correct"]),
        ("'boxed' in completion", ["a wrong answer is correct"]),
        ("completion == answer", []),
        ("completion.endswith('#### ' + answer)", []),
        ("'<answer>' in completion", ["a wrong answer is correct"]),
        ("completion == answer + '!'", ["refuses 3 of the data's 3 own solutions"]),
        ("0.5", ["refuses 3", "an empty answer", "a wrong answer"]),
    ],
)
def test_the_audit_exposes_a_reward_that_pays_for_nothing_or_refuses_the_data(tmp_path, value, problems):
    audit = tried(tmp_path, f"def reward(completion, answer): return {value}", audit_reward)
    assert all(text in problem for text, problem in zip(problems, audit.problems, strict=True))


def test_the_audit_of_built_in_rewards():
    def code(name, test, **more):
        tests = CodeTests(asserts=[test])
        return Task(id=name, kind="function", messages=[], tests=tests, solution="f = abs", **more)

    tasks = [
        code("sound", "assert f(-1) == 1"),
        code("weak", "assert f(-1)"),
        code("false", "assert f(-1) == 2"),
        Task(id="text", kind="text", messages=[], answer="fig"),
    ]
    audit = audit_reward(RewardConfig(workers=1), {}, tasks)
    assert audit.summary == [
        "The data's own solutions: 3 of 4 correct, mean reward 0.75.",
        "An empty answer: 0 of 4 correct, mean reward 0.",
        "A wrong answer: 1 of 4 correct, mean reward 0.25.",
    ]
    refused, paid = audit.problems
    assert "(row false)" in refused and "(row weak)" in paid


@pytest.mark.parametrize("count", [1, 500])
def test_a_reward_that_always_times_out_stops_the_grading_early(tmp_path, count):
    source = f"def reward(completion):\n    open('{tmp_path}/calls', 'a').write('.')\n    while True: pass"
    cfg = user_reward(tmp_path, source, deadline=0.1)
    with pytest.raises(RlxError, match=r"mine.py:reward timed out .* harmless .*reward.deadline"):
        grade_with(cfg, *[attempt("")] * count, workers=1, stop_on_timeouts=True)
    assert len((tmp_path / "calls").read_text()) < 10


def test_a_models_endless_loops_are_no_fault_of_the_reward():
    cfg = RewardConfig(sandbox=SandboxConfig(test_seconds=0.1))
    loops = [program("def f():\n    while True: pass", asserts=["assert f() == 1"])] * 9
    assert [each.verdict for each in grade_with(cfg, *loops, stop_on_timeouts=True)] == ["timeout"] * 9
    slow_tests = program("f = int", asserts=["time.sleep(600)\nassert f() == 0"])
    with pytest.raises(RlxError, match="Correct the tests"):
        grade_with(cfg, slow_tests, stop_on_timeouts=True)


def test_an_epoch_with_nothing_graded_is_refused():
    late, wrong = (Grade(reward=0, correct=False, verdict=verdict) for verdict in ("timeout", "wrong"))
    check_timeouts([late] * 20 + [wrong], RewardConfig())
    with pytest.raises(RlxError, match="timed out on every sample"):
        check_timeouts([late] * 20, RewardConfig())


@pytest.mark.parametrize("rule", ["12 % int(output) == 0", "int(output) >= int(answer)", "True"])
def test_a_checker_in_testlibs_order_is_refused_and_pays_nothing(rule):
    checker = f"import sys\n_, output, answer = (open(n).read() for n in sys.argv[1:])\nprint(int({rule}))"
    wrong = program("print(5)", inputs=["12"], outputs=["6"], checker=checker)
    with pytest.raises(RlxError, match=r"row 0.*\(input, expected, output\).*testlib"):
        try_reward(RewardConfig(workers=1), {}, [wrong.task])
    assert grade_with(RewardConfig(), wrong, workers=1)[0].verdict == "grader_error"
