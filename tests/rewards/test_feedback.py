"""What agents are told between turns, and what they are not."""

import json

import pytest
from rewards.helpers import attempt, program, user_reward, with_team

from rlx.errors import RlxError
from rlx.rewards.config import RewardConfig
from rlx.rewards.expert import expert_question, no_edits, read_edits
from rlx.rewards.feedback import FeedbackConfig
from rlx.rewards.grader import Grader
from rlx.rewards.preflight import preflight
from rlx.rewards.sources import read_sources

ASSERTS = ["assert f(101) == 202", "assert f(303) == 606", "assert f(404) == 808"]
AUX = "def aux(x):\n    return 2 * x"
REQUEST = "Check your code, and write it again in full, corrected if need be."


@pytest.fixture(scope="module", params=["code", "code_levels"])
def tell(request):
    """One warm grader serves every mode, since it reads the settings at each call."""
    cfg = FeedbackConfig()
    with Grader(RewardConfig(name=request.param), {}, cfg, workers=1) as grader:

        def told(attempt, **settings):
            vars(cfg).update(vars(FeedbackConfig(**settings)))
            return grader.feedback([attempt], grader.grade([attempt]))[0]

        yield told


def returning(expression, asserts=ASSERTS):
    return program(f"def f(x):\n    return {expression}", asserts=asserts)


def test_each_mode_says_more_than_the_last(tell):
    wrong = returning("{101: 202, 404: 0}[x]")
    levels = "`f` is defined.\nThe syntax is valid.\nVisible tests passed: 1 of 3.\n"
    failures = (
        "Failed: assert f(303) == 606\n  KeyError: 303\nFailed: assert f(404) == 808\n  AssertionError\n"
    )
    expected = {
        "plain": "",
        "passed": "Your code did not pass the visible tests.\n",
        "level_passed": levels,
        "level_feedback": levels + failures,
        "auto": levels + failures,
    }
    for mode, remarks in expected.items():
        assert tell(wrong, mode=mode, sandbox_slice="all") == [remarks + REQUEST]


@pytest.mark.parametrize(
    ("chosen", "shown"),
    [(1, [0]), ("2", [0, 1]), (-1, [2]), (-9, [0, 1, 2]), (9, [0, 1, 2]), (0, [0, 1, 2]), (None, [0, 1, 2])],
)
def test_the_slice_chooses_the_tests(tell, chosen, shown):
    (told,) = tell(returning("0"), sandbox_slice=chosen)
    assert [number for number, test in enumerate(ASSERTS) if test in told] == shown
    assert f"passed: 0 of {len(shown)}." in told


@pytest.mark.parametrize("mode", ["plain", "passed", "level_passed", "level_feedback"])
@pytest.mark.parametrize("chosen", [1, -1])
@pytest.mark.parametrize("expression", ["2 * x", "0", "2 * x if x == 101 else exit()"])
def test_hidden_tests_change_no_message(tell, mode, chosen, expression):
    told = [
        tell(returning(expression, [ASSERTS[0], *hidden][::chosen]), mode=mode, sandbox_slice=chosen)
        for hidden in ([], ASSERTS[1:], ["assert f(1) == 7"])
    ]
    assert told[0] == told[1] == told[2]


def test_a_program_never_meets_a_hidden_input_during_feedback(tell):
    check = """
def check(candidate):
    xs = [1]
    xs.append(2)
    candidate(777)
    result = candidate(888)
    assert result == 0
    assert candidate(999) == 0
    result = candidate(xs)
    assert result == 0
"""
    text = "seen = []\ndef f(x):\n    seen.append(x)\n    return {}[str(seen)] if x == [1, 2] else 0"
    (told,) = tell(program(text, check=check, entry_point="f"), sandbox_slice=-1)
    assert "KeyError: '[[1, 2]]'" in told


@pytest.mark.parametrize(("name", "base"), [("code", 0), ("code_levels", 1.1)])
def test_hard_coding_a_shown_test_earns_nothing(name, base):
    feedback = FeedbackConfig()
    attempts = [returning(text) for text in ("202", "606", "2 * x * (x > 101)", "2 * x")]
    with Grader(RewardConfig(name=name, partial_credit=True), {}, feedback, workers=1) as grader:

        def thirds(**settings):
            vars(feedback).update(vars(FeedbackConfig(**settings)))
            return [round(3 * (grade.reward - base), 6) for grade in grader.grade(attempts)]

        assert thirds() == [0, 1, 2, 3]
        assert thirds(sandbox_slice=-2) == [1, 0, 0, 3]
        for settings in ({"reward_revealed": True}, {"mode": "level_passed"}, {"sandbox_slice": "all"}):
            assert thirds(**settings) == [1, 1, 2, 3]


def test_only_the_last_agent_hears_of_teamwork(tell):
    main = program("def f(x):\n    aux(x)\n    y = aux(1)\n    aux(2)\n    return 2 * x", asserts=ASSERTS)
    common = "The syntax is valid.\nVisible tests passed: 1 of 1.\n"
    assert tell(with_team(main, aux=AUX), mode="level_passed") == [
        f"`aux` is defined.\n{common}{REQUEST}",
        f"`f` is defined.\n{common}You discard the result of `aux`.\n{REQUEST}",
    ]
    both = f"`aux` is defined.\n`f` is defined.\n{common}"
    assert tell(with_team(main, aux=AUX)) == [
        both + REQUEST,
        f"{both}You discard the result of `aux`: aux(x); y = aux(1)\n{REQUEST}",
    ]


@pytest.mark.parametrize(
    ("body", "remarks"),
    [
        ("y = aux(x)\n    return y + 0", f"You use the result of `aux`.\n{REQUEST}"),
        ("return aux(x)", "`f` only wraps a helper."),
        ("return 2 * x", "You do not call `aux`."),
        ("pass", "`f` is missing, or returns no value."),
    ],
)
def test_remarks_on_the_last_agents_function(tell, body, remarks):
    assert remarks in tell(with_team(program(f"def f(x):\n    {body}", asserts=ASSERTS), aux=AUX))[1]


def test_a_syntax_error_has_its_author_line_and_column(tell):
    broken = with_team(returning("aux(x)"), aux="def aux(x):\n    return 2 $ x")
    error = "SyntaxError: invalid syntax (line 2, column 14: return 2 $ x)\nNo test was run."
    aux, main = tell(broken)
    assert f"In your code: {error}" in aux and f"In a teammate's code: {error}" in main
    assert not any("line 2" in told for told in tell(broken, mode="level_passed"))


def test_a_long_message_is_cut_and_keeps_its_request(tell):
    (told,) = tell(returning("exec('raise ValueError(chr(0xD800) + 900 * chr(97))')"), max_characters=200)
    assert len(told.encode()) == 200 and told.endswith(f"aaa...\n{REQUEST}")


def test_other_tasks_and_rewards_get_one_bit(tmp_path):
    script = program("print(1)", inputs=["1", "2"], outputs=["1", "2"])
    attempts = [attempt("7", answer="7"), with_team(attempt("8", answer="7"), aux=""), script, attempt("7")]
    with Grader(RewardConfig(), {}, workers=1) as grader:
        told = grader.feedback(attempts, grader.grade(attempts))
    assert [[each.partition("\n")[0] for each in team] for team in told] == [
        ["Your answer was correct."],
        ["Your team's answer was not correct."] * 2,
        ["Your code passed the visible tests."],
        # The grader failed, for want of an answer.
        [REQUEST.replace("code", "answer")],
    ]
    cfg = user_reward(tmp_path, "def reward(completion):\n    return 1")
    for mode, remark in [("auto", "Your answer was correct."), ("level_passed", "passed: 0 of 1")]:
        with Grader(cfg, read_sources(cfg), FeedbackConfig(mode=mode), workers=1) as grader:
            assert remark in grader.feedback([returning("0")], grader.grade([returning("0")]))[0][0]


@pytest.mark.parametrize("value", ["first", "", "1.5", 1.5, True, "1:3"])
def test_a_senseless_slice_is_refused(value):
    with pytest.raises(RlxError, match=r"feedback\.sandbox_slice"):
        FeedbackConfig(sandbox_slice=value).check("feedback")


def test_a_mode_that_does_not_fit_the_tasks_is_refused(tmp_path):
    cfg, feedback = user_reward(tmp_path, ""), FeedbackConfig(mode="level_passed")
    with pytest.raises(RlxError, match="is for function tasks, but the data has math"):
        preflight(cfg, {}, {"math"}, {"answer"}, feedback)
    with pytest.raises(RlxError, match="needs each task's tests"):
        preflight(cfg, {}, {"function"}, set(), feedback)


def test_an_expert_sees_the_problem_and_the_code_but_no_test():
    last = returning("aux(x)")
    last.task.messages.append({"role": "user", "content": "Double it."})
    question = expert_question(with_team(last, aux=AUX))
    assert all(part in question for part in ("Double it.", AUX, last.text, '"aux"', '"main"'))
    assert "101" not in question


@pytest.mark.parametrize(
    "reply",
    [
        '{"aux": "AAA", "main": "MMM"}',
        'Sure {"so}:\n```json\n{\n "main": ["MMM", ""],\n "aux": "AAA\nand more"\n}\n```\nUse {"x": 1}.',
        '<think>{"aux": "no", "main": "no"}</think>{"edits": {"aux": {"add": "AAA"}, "main": "MMM"}}',
    ],
)
def test_each_agent_gets_only_its_own_edits(reply):
    aux, main = read_edits(reply, with_team(returning("0"), aux=AUX))
    assert ("AAA" in aux, "MMM" in aux, "AAA" in main, "MMM" in main) == (True, False, False, True)


def test_replies_without_edits():
    team = with_team(returning("0"), aux=AUX)
    shape = expert_question(team).splitlines()[-1]
    for reply in ("", "Looks fine.", '{"aux": "AAA"}', '{"aux": "A", "main": "cut o', shape):
        assert read_edits(reply, team) is None
    assert read_edits(json.dumps({"aux": "", "main": None}), team) == no_edits(team)
    assert len(no_edits(team)) == 2 and len(read_edits('{"main": "x"}', returning("0"))) == 1
