"""The levelled reward, and every reward with a team. Expected points are added up by hand."""

import json

import pytest
from rewards.helpers import attempt, grade_with, per_test, program, user_reward, with_team

from rlx.data.task import CodeTests
from rlx.errors import RlxError
from rlx.rewards.config import RewardConfig, SandboxConfig
from rlx.rewards.grader import Grader
from rlx.rewards.preflight import check_fields

ASSERTS = [f"assert f({n}) == {2 * n + 1}" for n in range(4)]
AUX = "def aux(x):\n    return 2 * x"
ALONE = "def f(x):\n    return 2 * x + 1"
TOGETHER = "def f(x):\n    y = aux(x)\n    return y + 1"


def team(main, **helpers):
    return with_team(program(main, asserts=ASSERTS), **(helpers or {"aux": AUX}))


def components(grade):
    return json.loads(grade.detail)["components"]


@pytest.fixture(scope="module")
def levels():
    with Grader(RewardConfig(name="code_levels"), {}, workers=1) as grader:
        yield lambda attempt: grader.grade([attempt])[0]


@pytest.mark.parametrize(
    ("text", "reward", "verdict"),
    [
        ("I cannot.", 0, "no_answer"),
        ("def g(x):\n    return 2 * x + 1", 0, "no_answer"),
        ("def f(x):\n    print(x)", 0, "wrong"),
        ("def f(x):\n    def g():\n        return 1\n    return None", 0, "wrong"),
        ("def f(x):\n    print(x  # return x", 0, "error"),
        ("def f(x):\n\n    return (x +", 0.6, "error"),
        ("def f(x):\n    return -1", 1.1, "wrong"),
        (f"import missing\n{ALONE}", 1.1, "error"),
        ("def f(x):\n    return 1", 1.35, "wrong"),
        (ALONE, 2.1, "passed"),
        ("f = lambda x: math.floor(2 * x + 1.5)", 2.1, "passed"),
        (
            "from operator import add\ndef f(x):\n def g():\n  return x\n return add(g(), x + 1)",
            2.1,
            "passed",
        ),
        (f"{AUX}\n{TOGETHER}", 2.1, "passed"),
    ],
)
def test_a_lone_agents_levels(levels, text, reward, verdict):
    grade = levels(program(text, asserts=ASSERTS))
    assert (grade.reward, grade.verdict, grade.correct) == (reward, verdict, verdict == "passed")


def test_a_correct_function_need_not_return_anything(levels):
    in_place = program("def f(xs):\n    xs.sort()", asserts=["xs = [2, 1]\nf(xs)\nassert xs == [1, 2]"])
    assert levels(in_place).reward == 2.1


@pytest.mark.parametrize(
    ("aux", "main", "reward"),
    [
        (AUX, TOGETHER, 4),
        (f"Here:\n```python\n{AUX}\n```", f"```python\n{TOGETHER}\n```\nDone.", 4),
        (AUX, "def f(x):\n    total = sum(map(aux, [x]))\n    return total + 1", 4),
        (AUX, "def g(x):\n    return aux(x)\ndef f(x):\n    return g(x) + 1", 4),
        (AUX, "def f(x):\n    '''Doc.'''\n    # why\n    return aux(x) + 1", 3),
        (AUX, "def f(x):\n    y = aux(x) + 1\n    return y", 3),
        (AUX, "def f(x):\n    aux(x)\n    return 2 * x + 1", 3.5),
        (AUX, "def f(x):\n    _ = aux(x)\n    return 2 * x + 1", 3.5),
        (AUX, ALONE, 2.5),
        (AUX, f"{ALONE}  # aux(x)\naux(1)", 2.5),
        (AUX, "def f(x):\n    aux = lambda n: 2 * n\n    y = aux(x)\n    return y + 1", 2.5),
        (AUX, "def f(x):\n    y = aux(x)\n    return y * x + 1", 2),
        ("def aux(x):\n    return -9", f"{AUX}\n{TOGETHER}", 1.5),
        ("def aux(x):\n    return -9", f"if True:\n    aux = lambda n: 2 * n\n{TOGETHER}", 1.5),
        ("No idea.", ALONE, 2.1),
        ("def other(:\n    return 1", ALONE, 2.1),
        ("No idea.", f"{AUX}\n{TOGETHER}", 2.1),
        ("No idea.", TOGETHER, 1.1),
        ("def aux(x):\n    return (", ALONE, 1),
        (f"{AUX}\n{ALONE}", "No idea.", 0.4),
    ],
)
def test_a_teams_levels(levels, aux, main, reward):
    grade = levels(team(main, aux=aux))
    assert grade.reward == reward
    assert grade.correct == (components(grade)["tests"] == 1)


def test_as_published_one_passing_test_earns_the_bonuses():
    cfg = RewardConfig(name="code_levels", bonus_needs_all_tests=False, shift=-4)
    wrapper, none_passed, perfect = grade_with(
        cfg, team("def f(x):\n    return aux(x) ** 0"), team("def f(x):\n    return aux(x)"), team(TOGETHER)
    )
    assert components(wrapper) == {
        **{"aux_defined": 0.4, "main_defined": 0.6, "syntax": 0.5, "tests": 0.25},
        **{"aux_called": 0.5, "no_wrapper": 0, "aux_discarded": 0, "total": 2.25},
        **{"tests_passed": 1, "tests_total": 4, "timeouts": 0},
    }
    assert (wrapper.reward, wrapper.correct) == (2.25 - 4, False)
    assert (none_passed.reward, perfect.reward) == (1.5 - 4, 0)


def test_several_helpers_share_the_points_of_one(levels):
    one = "def one():\n    return 1"
    both = "def f(x):\n    y = aux(x)\n    return y + one()"
    assert levels(team(both, aux=AUX, one=one)).reward == 4
    assert levels(team(TOGETHER, aux=AUX, one=one)).reward == 2.5 + 0.25 + 0.5
    assert levels(team(TOGETHER, aux=AUX, one="")).reward == 2.3 + 0.25 + 0.5


@pytest.mark.parametrize("main", ["    y = aux([x])\n    return y + 1", TOGETHER.replace("(x)\n", "([x])\n")])
def test_a_helper_has_the_prompts_imports_and_functions(levels, main):
    starter = 'from typing import List\ndef twice(x):\n    return 2 * x\ndef f(x):\n    """Odd."""\n'
    check = "def check(candidate):\n    for n in range(3):\n        assert candidate(\n  n) == 2 * n + 1"
    last = program(main, check=check, entry_point="f", starter=starter)
    assert levels(with_team(last, aux="def aux(xs: List[int]):\n    return twice(xs[0])")).reward == 4


def test_a_helper_has_the_imports_of_a_prefix(levels):
    prefix = "```python\nfrom typing import List\ndef f(x):\n"
    body = "    y = aux([x])\n    return y + 1\n```"
    last = attempt(body, kind="function", prefix=prefix, tests=CodeTests(asserts=ASSERTS))
    assert levels(with_team(last, aux="def aux(xs: List[int]):\n    return 2 * xs[0]")).reward == 4


def test_after_three_time_outs_the_other_tests_fail_and_earned_points_stay():
    cfg = RewardConfig(name="code_levels", sandbox=SandboxConfig(test_seconds=0.2))
    text = "import time\ndef f(x):\n    time.sleep(x)\n    return 1"
    (grade,) = grade_with(cfg, program(text, asserts=[f"assert f({n}) == 1" for n in (0, 99, 99, 99, 0)]))
    assert per_test(grade) == ["passed", "timeout", "timeout", "timeout", "not_run"]
    assert (grade.reward, grade.verdict, components(grade)["timeouts"]) == (1.3, "timeout", 3)


def test_levels_as_a_further_term_keep_their_components():
    (grade,) = grade_with(RewardConfig(name="code", plus=["0.5*code_levels"]), team(TOGETHER))
    assert (grade.reward, components(grade)["total"]) == (3, 4)


def test_levels_are_refused_for_other_tasks():
    with pytest.raises(RlxError, match="for function tasks, but the data has stdio"):
        check_fields(RewardConfig(name="code_levels"), {"function", "stdio"}, {"tests"})


def test_code_runs_what_the_team_wrote_as_one_program(grade):
    assert grade(team(TOGETHER, anyone=AUX)).reward == 1
    assert grade(team(TOGETHER, anyone="No idea.")).reward == 0
    script = program("print(aux(int(input())))", inputs=["4"], outputs=["8"])
    assert grade(with_team(script, aux=AUX)).correct


def test_an_answer_is_the_last_agents(grade):
    assert grade(with_team(attempt("7", answer="7"), aux="8")).correct
    assert not grade(with_team(attempt("8", answer="7"), aux="7")).correct


def test_a_users_function_gets_every_agent(tmp_path):
    source = """
        def reward(prompt, completion, prompt_ids, completion_ids, **row):
            aux = {"name": "aux", "prompt": "to aux", "completion": "1", "prompt_ids": [1], "completion_ids": [2]}
            assert row["team"][0] == aux and row["row_team"] == "red" and completion == "=2"
            return [(each["name"], each["completion"]) for each in row["team"]] == [("aux", "1"), ("main", "=2")]
    """  # noqa: E501
    last = attempt("2", prefix="=", row={"team": "red"})
    (grade,) = grade_with(user_reward(tmp_path, source), with_team(last, aux="1"))
    assert (grade.reward, grade.detail) == (1, None)
