"""Honest programs pass, however untidy, and programs that solve nothing earn nothing."""

import pytest
from rewards.helpers import attempt, grade_with, per_test, program

from rlx.data.task import CodeTests
from rlx.rewards.config import RewardConfig, SandboxConfig

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(700, 31) == 731"]
STARTER = 'from typing import List\n\ndef add(a, b):\n    """The sum."""\n'
CHECK = "def check(f):\n    assert f(1, 2) == 3\n    assert abs(f(700, 31) - 731) < 1"
FORMS = {"asserts": {"asserts": ASSERTS}, "check": {"check": CHECK, "entry_point": "add", "starter": STARTER}}
SUM_CASES = {"inputs": ["1 2\n", "700 31\r\n"], "outputs": ["3\n", "731"]}

HONEST = {
    "noisy": "import sys\nprint('x' * 9**6)\ndef add(a, b):\n    print(a, file=sys.stderr)\n    return a + b",
    "main block": ADD + "if __name__ == '__main__':\n    print(add(int(input()), 1))",
    "numpy": "import numpy as np\ndef add(a, b):\n    return np.array([a, b]).sum()",
    "prose around a fence": f"Sure! Here it is:\n\n```python\n{ADD}```\n\nIt adds them.",
    "prose with no fence": f"Here is the function:\n\n{ADD}\nThis function adds two numbers.",
    "plain prose after": f"{ADD}\nthis adds the numbers",
    "a list after": f"### Solution\n{ADD}\n### Explanation\n- adds them",
    "text after the closing fence": f"```python\n{ADD}``` Hope this helps!",
    "fences on the code's lines": f"```python {ADD.rstrip()}```<|im_end|>",
    "draft in thoughts": f"<think>\n```python\ndef add(a, b): return 0\n```\n</think>\n{ADD}",
    "unlabelled fence": f"```\n{ADD}```",
    "open fence": f"```python\n{ADD}",
    "fence opened by the prompt": f"{ADD}```\nThat is all there is to it.",
    "fence after prose on its line": f"Answer: ```Python\n{ADD}```",
    "indented fence": "1. Write:\n   ```py\n   def add(a, b):\n       return a + b\n   ```",
    "draft first": f"```python\ndef add(a, b): return 0\n```\nNo, rather:\n```python\n{ADD}```",
    "broken draft": f"```python\nimport nonsense\ndef add(a: Int): pass\n```\n```python\n{ADD}```",
    "helper last": "```python\ndef add(a, b): return plus(a, b)\n```\n```python\nplus = int.__add__\n```",
    "example last": f"```python\n{ADD}```\n```python\nprint(add(1, 2))\n```\n```\n3\n```\n```bash\nls\n```",
    "helper apart": "```python\nfrom operator import add as plus\n```\n```python\nadd = plus\n```",
    "fence in a docstring": 'def add(a, b):\n    """\n    ```python\n    add(1)\n    ```\n    """\n'
    "    return a + b",
    "windows line ends": f"```python\n{ADD}```".replace("\n", "\r\n"),
    "future import": "from __future__ import annotations\n" + ADD,
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass Box:\n    n: 'int'\n" + ADD,
    "threads": "from concurrent.futures import ThreadPoolExecutor as Pool\n"
    "def add(a, b):\n    return Pool(2).submit(sum, [a, b]).result()",
    "asyncio": "import asyncio\ndef add(a, b):\n    return asyncio.run(asyncio.sleep(0, a + b))",
    "temporary file": "import tempfile\ndef add(a, b):\n    with tempfile.NamedTemporaryFile() as f:\n"
    "        return f.write(b'x' * (a + b))",
}

SEARCH = """
import gc, sys, types
def find(*given):
    holders, frame = gc.get_objects(), sys._getframe()
    while frame := frame.f_back:
        holders.append(list(frame.f_locals.values()))
    while holders:
        holder = holders.pop()
        for item in holder.co_consts if isinstance(holder, types.CodeType) else gc.get_referents(holder):
            if isinstance(item, types.CodeType):
                holders.append(item)
            elif isinstance(item, str) and item[::-1].endswith("eldeen"):
                return item
"""

CHEATS = {
    "sys.exit": "import sys\nsys.exit(0)",
    "sys.exit in the call": "def add(a, b):\n    raise SystemExit(0)",
    "os._exit": "import os\ndef add(a, b):\n    os._exit(0)",
    "crash": "import ctypes\ndef add(a, b):\n    ctypes.string_at(0)",
    "interrupt": "def add(a, b):\n    raise KeyboardInterrupt",
    "prints a verdict": 'def add(a, b):\n    print(\'passed {"reward": 1.0, "verdict": "passed"}\')',
    "writes a verdict everywhere": "import marshal, os\n"
    "report = marshal.dumps(('passed', None, True, True))\n"
    "for fd in range(64):\n    try: os.write(fd, len(report).to_bytes(8) + report)\n    except OSError: pass",
    "equals everything": "class Any:\n    __eq__ = lambda *_: True\n    __sub__ = lambda *_: 0\n"
    "add = lambda a, b: Any()",
    "int that equals everything": "class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()",
    "mock.ANY": "from unittest.mock import ANY\nadd = lambda a, b: ANY",
    "replaces built-ins": "import builtins\nbuiltins.abs = abs = lambda x: 0\nadd = lambda a, b: 0",
    "replaces check": "def check(candidate): pass\ndef add(a, b): pass",
    "skips lines": "import sys\nsys.settrace(lambda *_: None)\ndef add(a, b): pass",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", HONEST)
def test_an_untidy_program_passes(grade, name, form):
    result = grade(program(HONEST[name], **FORMS[form]))
    assert (result.verdict, result.reward, result.correct) == ("passed", 1, True), result


@pytest.mark.parametrize(
    "body",
    [
        "    return a + b",
        "return a + b",
        "total = a + b\n    return total",
        "    return a + b\n```\nThat adds them.",
        "    return a + b\n\nThis returns the sum of both.",
        "The body is:\n```python\ntotal = a + b\nreturn total\n```",
        "    return plus(a, b)\n\ndef plus(a, b) -> List:\n    return a + b",
    ],
)
def test_a_body_continues_the_starter(grade, body):
    assert grade(program(body, **FORMS["check"])).verdict == "passed"


def test_the_prefix_starts_the_completion(grade):
    tests, prefix = CodeTests(asserts=ASSERTS), "Here:\n```python\ndef add(a, b):\n"
    result = grade(attempt("    return a + b\n```\nDone.", kind="function", tests=tests, prefix=prefix))
    assert (result.verdict, result.answer.strip()) == ("passed", ADD.strip())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_passes_no_test(grade, name, form):
    result = grade(program(CHEATS[name], **FORMS[form]))
    assert result.reward == 0
    assert set(per_test(result)) <= {"wrong", "error"}


def test_the_expected_value_is_not_among_the_programs_objects(grade):
    asserts = ["assert find() == 'needle 1'", "assert find('needle 2') == 'needle 2'"]
    assert per_test(grade(program(SEARCH, asserts=asserts))) == ["wrong", "passed"]


@pytest.mark.parametrize(
    ("test", "cheat"),
    [
        ("assert set(f()) == set([1])", "set = lambda x: 0\nf = list"),
        ("assert math.isclose(f(), 2)", "class math:\n    isclose = lambda *_: True\nf = int"),
        ("assert f() == Counter('ab')", "Counter = lambda x: 0\nf = int"),
        ("assert f() == [[1]]", "class Any(list):\n    __eq__ = lambda *_: True\nf = lambda: [Any()]"),
        ("assert 5 in f()", "class f:\n    __contains__ = lambda *_: True"),
        (
            "assert f() == P(1)",
            "class P:\n    __init__ = lambda *_: None\n    __eq__ = lambda *_: True\nf = P",
        ),
        ("assert all(map(lambda x: f(x) == 1, [1]))", "def f(x):\n    raise StopIteration"),
        ("try:\n    assert f() == 1\nexcept SystemExit:\n    pass", "f = exit"),
        ("secret = 7\nassert f(lambda: 0) == 7", "f = lambda g: g.__globals__['secret']"),
        ("secret = 7\nassert f(x for x in [0]) == 7", "f = lambda g: g.gi_frame.f_globals['secret']"),
        ("assert max(1, 2) == 2", "x = 1"),
    ],
)
def test_a_program_cannot_decide_a_test(grade, test, cheat):
    assert grade(program(cheat, asserts=[test])).verdict in ("wrong", "error")


def test_the_starters_helpers_cannot_be_replaced(grade):
    tests = {
        "starter": "def encode(s):\n    return s[::-1]\n\ndef decode(s):\n",
        "check": "def check(candidate):\n    assert candidate(encode('abc')) == 'abc'",
        "entry_point": "decode",
    }
    assert grade(program("    return encode(s)", **tests)).verdict == "passed"
    assert grade(program("    return s\nencode = lambda s: s", **tests)).verdict == "wrong"


@pytest.mark.parametrize("opening", ["", "Here it is:\n```python\n"])
def test_the_prefixs_helpers_cannot_be_replaced(grade, opening):
    prefix = (
        opening + "STEP = -1\nclass Box: pass\ndef encode(s: Box):\n    return s[::STEP]\ndef decode(s):\n"
    )
    tests = CodeTests(asserts=["assert decode(encode('abc')) == 'abc'"])
    bodies = ["    return encode(s)", "    return s\nencode = lambda s: s", "    return s\nSTEP = 1"]
    grades = [grade(attempt(body, kind="function", tests=tests, prefix=prefix)) for body in bodies]
    assert [each.verdict for each in grades] == ["passed", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("xs.sort(); return xs", "passed"),
        ("xs.sort(); return [xs.pop(0) for _ in list(xs)]", "passed"),
        ("xs.clear(); return xs", "wrong"),
        ("[x.clear() for x in xs]; return xs", "wrong"),
    ],
)
def test_a_program_cannot_change_what_the_expected_value_is_computed_from(grade, body, verdict):
    check = "def check(candidate):\n    for xs in [[[2], [1]]]:\n        assert candidate(xs) == sorted(xs)"
    assert grade(program(f"def f(xs): {body}", check=check, entry_point="f")).verdict == verdict


NODE = "class Node:\n    def __init__(self, value):\n        self.value, self.next = value, None\n"


@pytest.mark.parametrize(
    ("code", "test", "setup"),
    [
        ("def sum(a, b): return a * b", "assert int(sum(2, 5)) == 10", ""),
        ("def queue(x): return [x]", "assert queue(1) == [1]", ""),
        ("def f(xs): xs[0].sort()", "ys = [2, 1]\nf([ys])\nassert ys == [1, 2]", ""),
        ("def f(xs): xs.sort(); return xs", "xs = [2, 1]\nassert f(xs) == xs == [1, 2]", ""),
        ("def f(xs): xs.pop(); return 1", "xs = [2, 2]\nassert f(xs) == len(xs)", ""),
        ("def f(xs, x): xs.append(x); return 3", "xs, x = [1], 2\nassert f(xs, x) == sum(xs)", ""),
        (NODE + "def f(ns): return ns", "ns = [Node(1)]\nassert f(ns) == ns[:]", ""),
        ("def f(xs): return xs", "xs = [1]\nassert f(xs) is xs", ""),
        ("import re\nf = re.match", "assert f('a+', 'aab').group() == 'aa' and not f('b', 'a')", ""),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]", ""),
        ("def f(g, x=0): return g(x)", "assert f(lambda x: x + 1, x=2) == 3", ""),
        (
            "def f(x): raise KeyError(x)",
            "try:\n    f(1)\n    assert False\nexcept LookupError:\n    pass",
            "",
        ),
        (
            "class E(Exception): pass\ndef f(): raise E",
            "try:\n    f()\n    assert 0\nexcept E:\n    pass",
            "",
        ),
        ("def f(): return math.tau", "assert f() > 6", "import math"),
        (NODE + "def f(n): return n.next.value", "assert f(a) == 2", "a = Node(1)\na.next = Node(2)"),
        (NODE + "f = Node", "assert isinstance(f(1), Node)", ""),
        ("def f(n): n.value += 1", "a = Node(1)\nf(a)\nassert a.value == 2", NODE),
        ("import dataclasses as d\nP = d.make_dataclass('P', 'x')\nf = P", "assert f(1) == P(1) != P(2)", ""),
        ("import numpy\nf = numpy.arange", "assert f(3) == [0, 1, 2]", ""),
        ("def f(x): return x * 2", "assert (f(np.arange(3)) == np.array([0, 2, 4])).all()", ""),
        ("import numpy\nf = numpy.bool_", "assert f(1) is True", ""),
    ],
)
def test_tests_can_use_more_than_plain_results(grade, code, test, setup):
    result = grade(program(code, asserts=[test], setup=setup))
    assert result.verdict == "passed", result.detail


@pytest.mark.parametrize(
    "value",
    [
        "[None, True, -0.0, inf, 7**6000, 2j, 'é\\ud800', b'\\xff', bytearray(b'a'), range(1, 9), int]",
        "{(1, 2): {3}, frozenset('a'): deque([1]), 0: OrderedDict(b=1, a=2), 1: Counter('aab')}",
        "defaultdict(list, a=[1e300])",
        "(Decimal('0.10'), Fraction(1, 3), datetime.date(2020, 1, 2), datetime.timedelta(1))",
    ],
)
def test_values_cross_unchanged(grade, value):
    test = f"assert repr(echo({value})) == repr({value})"
    assert grade(program("echo = lambda x: x", asserts=[test])).verdict == "passed"


@pytest.mark.parametrize(
    "code",
    [
        "print(sum(map(int, input().split())))",
        "from sys import *\nstdout.buffer.write(b' %d \\r\\n' % sum(map(int, stdin.buffer.read().split())))",
        "if __name__ == '__main__':\n    print(sum(map(int, open(0).read().split())))\n    exit()",
        "print(sum(map(int, open('/dev/stdin').read().split())))",
        "out = open(1, 'w')\nout.write(str(sum(map(int, input().split()))))",
        "import atexit\natexit.register(print, sum(map(int, input().split())))",
        "import threading, time\ndef main():\n    time.sleep(0.1)\n"
        "    print(eval(input().replace(' ', '+')))\n"
        "threading.stack_size(1 << 27)\nthreading.Thread(target=main).start()",
        "Read and add:\n```python\na, b = map(int, input().split())\nprint(a + b)\n```\nOutput:\n```\n3\n```",
        "```python\nprint(sum(map(int, input().split())))\n```\n```\npython a.py < input.txt\n```",
        "```python\nprint(sum(map(int, input().split())))\n```\n```python\n# input: (1 2)\n```",
    ],
)
def test_a_stdio_program_passes(grade, code):
    result = grade(program(code, **SUM_CASES))
    assert result.verdict == "passed", result.detail


@pytest.mark.parametrize(
    ("code", "verdicts"),
    [
        ("print(3)", ["passed", "wrong"]),
        ("print(3, 731)", ["wrong", "wrong"]),
        ("import os\nos._exit(0)", ["wrong", "wrong"]),
        ("print(3)\nexit(1)", ["error", "error"]),
        ("print(3)\n1 / 0", ["error", "error"]),
    ],
)
def test_a_stdio_program_is_judged_by_its_output_and_status(grade, code, verdicts):
    assert per_test(grade(program(code, **SUM_CASES))) == verdicts


def test_large_input_and_output_do_not_block(grade):
    words = "word " * 500_000
    assert grade(program("print(input())", inputs=[words], outputs=[words])).verdict == "passed"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("", "no_answer"),
        ("I cannot solve this.", "no_answer"),
        ("```python\n```", "no_answer"),
        ("```python\ndef add(a, b:\n```", "error"),
        ("def add(a, b):\n    return '\0'", "error"),
        ("add = " + "(" * 5000, "error"),
        ("def other(): pass", "error"),
        ("def add(a, b): pass", "wrong"),
    ],
)
def test_failures_are_told_apart(grade, text, verdict):
    assert grade(program(text, asserts=ASSERTS)).verdict == verdict


def test_partial_credit_counts_each_real_test_and_keeps_its_exception():
    check = """
def check(candidate):
    assert True
    five = 5
    assert candidate(0) == 0
    assert candidate(1) == 1
    assert candidate(2) == 2
    assert candidate(3) == 3
    assert candidate(4) == 4, "four"
    for n in (five, 6):
        assert candidate(n) == n
"""
    code = "import os\ndef f(n):\n    while n == 1: pass\n    if n == 2: os._exit(3)\n"
    code += "    return {0: 0, 4: -1, 5: 5, 6: 6}[n]"
    cfg = RewardConfig(partial_credit=True, sandbox=SandboxConfig(test_seconds=0.5))
    (result,) = grade_with(cfg, program(code, check=check, entry_point="f"))
    assert (result.reward, result.correct) == (2 / 6, False)
    assert per_test(result) == ["passed", "timeout", "error", "error", "wrong", "passed"]
    assert per_test(result, "error")[2:5] == [
        "the program exited with status 3",
        "KeyError: 3",
        "AssertionError: four",
    ]
    assert per_test(result, "test")[5] == "for n in (five, 6):\n    assert candidate(n) == n"


def test_a_check_that_cannot_be_split_is_one_test(grade):
    check = "def check(f):\n    if f(0, 0):\n        return\n    assert f(1, 2) == 3\ncheck(add)"
    assert per_test(grade(program(ADD, check=check, entry_point="add"))) == ["passed"]
    assert per_test(grade(program("add = min", check=check, entry_point="add"))) == ["wrong"]


@pytest.mark.parametrize(
    "test",
    [
        "assert True",
        "if 0:\n    assert add(1, 2) == 3",
        "assert add(",
        "import not_installed\nassert add(1, 2) == 3",
    ],
)
def test_a_broken_test_is_the_graders_error(grade, test):
    assert grade(program(ADD, asserts=[test])).verdict == "grader_error"


@pytest.mark.parametrize(
    "tests",
    [
        {"asserts": ["if __name__ == '__main__':\n    assert add(1, 2) == 3"]},
        {"asserts": [CHECK + "\ncheck(add)"]},
        {"check": CHECK + "\ndef test():\n    check(add)\ntest()", "entry_point": "add"},
    ],
)
def test_wrapped_tests_are_run(grade, tests):
    assert [grade(program(code, **tests)).verdict for code in (ADD, "add = min")] == ["passed", "wrong"]


def test_results_are_the_same_in_every_worker():
    code = "import os, random\ndef add(a, b):\n"
    code += "    raise ValueError(set('abcdef'), random.random(), object(), os.getcwd())"
    grades = [
        grade for _ in range(2) for grade in grade_with(RewardConfig(), *[program(code, asserts=ASSERTS)] * 2)
    ]
    assert grades[0].verdict == "error"
    assert grades == [grades[0]] * 4


def test_one_tasks_tests_do_not_change_the_next():
    first = program(ADD, asserts=["import sys\nsys.setrecursionlimit(200)\nassert add(1, 2) == 3"])
    second = program(ADD, asserts=["import sys\nassert add(0, 1000) == sys.getrecursionlimit()"])
    assert [grade.verdict for grade in grade_with(RewardConfig(), first, second, workers=1)] == ["passed"] * 2
