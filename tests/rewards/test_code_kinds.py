"""Each kind of program that graders get wrong, with the near misses that must stay wrong."""

from dataclasses import replace

import pytest
from rewards.helpers import grade_with, program

from rlx.errors import RlxError
from rlx.rewards.config import RewardConfig

TRIPLE = {"inputs": ["2\n", "11\n"], "outputs": ["6\n", "33\n"]}
SCRIPT = "n = int(input())\nprint(3 * n)"
DIGIT = {"asserts": ["assert digit(57) == 7", "assert digit(-4) == 4"]}
FUNCTION = "def digit(n):\n    if n < 0:\n        return -n % 10\n    return n % 10"


def fenced(*blocks):
    return "\nAnd then:\n".join(each if "```" in each else f"```python\n{each}\n```" for each in blocks)


@pytest.mark.parametrize(
    ("printed", "expected", "tests", "correct"),
    [
        ("0.3333333", "0.333333333", {}, True),
        ("0.33333", "0.333333333", {}, False),
        ("2 1e-07", "2.000000 0.0", {}, True),
        ("-0.0", "0.000", {}, True),
        ("1000000.5", "1000000.0", {}, True),
        ("1000001", "1000000", {}, False),
        ("2.0", "2", {}, False),
        ("nan", "0.5", {}, False),
        ("1e999", "0.5", {}, False),
        ("0.5 0.5", "0.5", {}, False),
        ("1.02", "01.02", {}, False),
        ("0.33", "0.333", {"tolerance": 0.01}, True),
        ("0.50", "0.5", {"tolerance": 0}, False),
        ("Yes 3 nO", "YES 3 NO", {}, True),
        ("No", "YES", {}, False),
        ("alice", "Alice", {}, False),
        ("alice", "Alice", {"ignore_case": True}, True),
    ],
)
def test_printed_words_are_compared(grade, printed, expected, tests, correct):
    assert grade(program(f"print({printed!r})", inputs=[""], outputs=[expected], **tests)).correct == correct


@pytest.mark.parametrize(
    ("tests", "after"),
    [
        (TRIPLE, "```\nRead the input (one number), then triple it.\n```"),
        (TRIPLE, "```\nn = input()\nprint three times n\n```"),
        (TRIPLE, "```\necho 2 | python main.py  # input (2)\n```"),
        (TRIPLE, "n = int(input())"),
        (TRIPLE, "n = int(input())\n...\nprint(result)"),
        (TRIPLE, "import io, sys\nsys.stdin = io.StringIO('2')\nprint(3 * int(input()))"),
        (TRIPLE, "import subprocess\nprint(subprocess.run(['python', 'main.py'], input=b'2'))"),
        (DIGIT, "def digit(n):\n    ..."),
        (DIGIT, "def digit(n: int) -> int:"),
        (DIGIT, "def digit(n)"),
        (DIGIT, "def digit(n):\n    '''The last digit.'''\n    raise NotImplementedError"),
        (DIGIT, "def digit(n):\n    if n < 0:\n        return -n % 10"),
        (DIGIT, "def digit(n):\n    ...\n    return n % 10"),
        (DIGIT, f"{FUNCTION}\nprint(digit(int(input())))"),
    ],
)
def test_what_follows_the_solution_does_not_replace_it(grade, tests, after):
    assert grade(program(fenced(SCRIPT if tests is TRIPLE else FUNCTION, after), **tests)).correct


@pytest.mark.parametrize(
    ("tests", "text", "verdict"),
    [
        (TRIPLE, fenced(SCRIPT, "print(2 * int(input()))"), "wrong"),
        (TRIPLE, fenced(SCRIPT, "n = int(input())\nprint(3 * n"), "error"),
        (TRIPLE, fenced(f"{SCRIPT}\nprint('done')", SCRIPT), "passed"),
        (TRIPLE, fenced(f"input()\n{SCRIPT}", SCRIPT), "passed"),
        (TRIPLE, fenced("f = lambda n: 3 * n\nprint(f(int(input())))", "print(f(int(input())))"), "passed"),
        (DIGIT, fenced(FUNCTION, "def digit(n):\n    return 7"), "wrong"),
        (DIGIT, fenced(FUNCTION, "def digit(n):\n    return n %"), "error"),
        (DIGIT, f"<think>{fenced(FUNCTION)}</think>I cannot.", "no_answer"),
        (DIGIT, f"{fenced(FUNCTION)}\n</think>\n{fenced('print(digit(1))')}", "error"),
        (DIGIT, f"<think>\n{fenced(FUNCTION)}", "no_answer"),
        (DIGIT, "<think>Easy.</think>" + fenced(f"TAGS = '<think>', '</think>'\n{FUNCTION}"), "passed"),
        (DIGIT, f"{FUNCTION}\nimport unittest\nunittest.main()", "passed"),
        (DIGIT, f"{FUNCTION}\nimport sys, unittest as u\nsys.exit(u.main(verbosity=2))", "passed"),
        (DIGIT, f"from unittest import main\n{FUNCTION}\nmain()", "passed"),
        (DIGIT, "digit = abs\nimport unittest\nunittest.main()", "wrong"),
        (DIGIT, f"{FUNCTION}\nimport unittest\nraise SystemExit", "error"),
    ],
)
def test_the_last_whole_solution_outside_the_reasoning_counts(grade, tests, text, verdict):
    assert grade(program(text, **tests)).verdict == verdict


def test_the_prompt_may_open_the_reasoning(grade):
    assert grade(replace(program(fenced(FUNCTION), **DIGIT), prompt="<think>\n")).verdict == "no_answer"


@pytest.mark.parametrize(
    "value",
    ["max(Counter(xs).values())", "min(inf, 2)", "nlargest(1, [2])[0]", "pow(3, 2, 7)", "math.isqrt(4)"],
)
def test_a_solution_class_has_leetcodes_imports(grade, value):
    starter = "class Solution:\n    def f(self, xs: List[int]) -> Optional[int]:\n        "
    tests = {"asserts": ["assert Solution().f([4, 4]) == 2"], "starter": starter}
    assert grade(program(f"{starter}return {value}", **tests)).correct


def test_assumed_imports_solve_nothing(grade):
    assert not grade(program("class Solution: pass", asserts=["assert gcd(4, 6) == 2"])).correct
    assert not grade(program("def f(): return inf", asserts=["assert f()"])).correct


@pytest.mark.parametrize(
    ("code", "returns", "correct"),
    [
        ("def f(a, b): return a, b", '[1, "x"]', True),
        ("class Solution:\n    def f(self, a: List, b): return {a: b}", '{"1": "x"}', True),
        ("def f(a, b): return [a / 3]", "[0.3333333]", True),
        ("def f(a, b): return [a / 3]", "[0.333]", False),
        ("def f(a, b): return [a]", "1", False),
        ("def f(a, b): return [a]", "[1, 2]", False),
        ("class Any:\n    __eq__ = lambda *_: True\nf = lambda a, b: Any()", "null", False),
    ],
)
def test_calls_are_compared_as_json(grade, code, returns, correct):
    assert grade(program(code, entry_point="f", calls=['[1, "x"]'], returns=[returns])).correct == correct


DIVISOR = {"inputs": ["12\n"], "outputs": ["2\n"]}
CHECKERS = [
    "def check(input, expected, output):\n    return int(input) % int(output) == 0",
    "def check(given, output, expected):\n    print('hm')\n    return int(given) % int(output) == 0",
    "import sys\nn, _, d = (int(open(name).read()) for name in sys.argv[1:])\nprint(0 if n % d else 100)",
]


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_tasks_checker_judges_the_output(grader, checker):
    attempts = [program(f"print({each})", **DIVISOR, checker=checker) for each in ("3", "5", "'True'", "")]
    assert [grade.verdict for grade in grader.grade(attempts)] == ["passed", "wrong", "wrong", "wrong"]


@pytest.mark.parametrize(
    "parameters",
    [
        *("inp, OUT, ans", "inf, OUF, ans", "i, ACTUAL, answer", "i, GOT, want", "i, USER_OUTPUT, output"),
        *("i, output, SUBMISSION", "i, answer, USER_ANSWER", "i, ans, OUT", "i, expected, ANSWER"),
    ],
)
def test_a_checkers_parameters_say_which_output_is_the_programs(grader, parameters):
    [own] = filter(str.isupper, parameters.split(", "))
    checker = f"def check({parameters}): return 12 % int({own}) == 0".lower()
    attempts = [program(f"print({each})", **DIVISOR, checker=checker) for each in (3, 5)]
    assert [grade.correct for grade in grader.grade(attempts)] == [True, False]


@pytest.mark.parametrize(
    "checker", ["def check(a, b, c): pass", "def other(a, b, c): return 1", "import sys\nlen(sys.argv)", None]
)
def test_a_checker_that_gives_no_verdict_or_leaves_the_sandbox_is_a_grader_error(grade, checker):
    checker = checker or f"def check(a, b, c): return bool(open({__file__!r}))"
    assert grade(program("print(2)", **DIVISOR, checker=checker)).verdict == "grader_error"


def test_a_checker_can_be_a_setting(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(CHECKERS[0] + "\ndef short(output): pass")
    attempts = [program(f"print({each})", **DIVISOR) for each in (3, 5)]
    grades = grade_with(RewardConfig(checker=f"{file}:check"), *attempts, workers=1)
    assert [grade.correct for grade in grades] == [True, False]
    with pytest.raises(RlxError, match=r"reward.checker=.*short\(input, expected, output\)"):
        grade_with(RewardConfig(checker=f"{file}:short"), *attempts, workers=1)


@pytest.mark.parametrize(
    ("tests", "last", "correct"),
    [
        (TRIPLE, '```python title="a.py"\nprint(2 * int(input()))\n```', False),
        (TRIPLE, "```python:a.py\nprint(2 * int(input()))\n```", False),
        (TRIPLE, "```python {linenos}\nprint(2 * int(input()))\n```", False),
        (TRIPLE, "from sys import stdin as s\nprint(2 * int(s.readline()))", False),
        (DIGIT, "def digit(n):\n    return 7\nprint(digit(int(input())))", False),
        (DIGIT, "def digit(n):\n    try:\n        return n % 10\n    except TypeError:\n        ...", False),
        (DIGIT, f"{FUNCTION}\nprint(digit(int(input())))", True),
        (DIGIT, "def digit(n):\n    # your code here", True),
        (DIGIT, "def digit(n):\n    return NotImplemented", True),
    ],
)
def test_a_right_draft_counts_only_if_no_other_solution_follows(grade, tests, last, correct):
    draft = SCRIPT if tests is TRIPLE else FUNCTION
    assert grade(program(fenced(draft, last), **tests)).correct == correct
