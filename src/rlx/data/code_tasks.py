"""The tests of a programming task, and what its question must show of them."""

import ast
import math
import re
from dataclasses import replace
from typing import Any

from rlx.data.cases import has_cases, joined, read_cases, require_pairs, stdio
from rlx.data.cells import (
    BadRow,
    as_flag,
    as_number,
    as_typed,
    brief,
    lower_keys,
    parse_python,
    plain_name,
    structure,
    structure_if_any,
)
from rlx.data.columns import Cells
from rlx.data.layouts import TEST_WRAPPERS
from rlx.data.task import CodeTests

# In a row without tests, these columns mean something else.
CODE_PARTS = ("entry_point", "checker", "ignore_case", "time_limit", "setup", "starter_code")

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_TEST_SOURCE = re.compile(r"\Aassert .*\(|^def check\(candidate\)", re.MULTILINE)
# How a test ends that names its own subject: check(add), or check(Solution().add).
_CHECK_CALL = re.compile(r"^check\((\w+(?:\(\)\.\w+)?)\)\s*\Z", re.MULTILINE)


def holds_tests(answer: Any) -> bool:
    """Whether an answer's cell has tests in it, as verl's `ground_truth` does for code."""
    value = _unwrapped(structure_if_any(answer))
    first = value[0] if isinstance(value, list) and value else value
    return bool(_TEST_SOURCE.search(first)) if isinstance(first, str) else has_cases(value)


def read_tests(cells: Cells, question: str) -> CodeTests:
    tests = _read_form(cells, question)
    return replace(
        tests,
        setup="\n".join(filter(None, [_typing_import(cells), _setup(cells), tests.setup])),
        time_limit=_time_limit(cells),
        checker=_checker(cells) if tests.inputs else "",
        tolerance=_tolerance(cells),
        ignore_case=(
            as_flag(cells.values["ignore_case"], cells.names["ignore_case"])
            if "ignore_case" in cells.values
            else None
        ),
    )


def _read_form(cells: Cells, question: str) -> CodeTests:
    column, value = cells.names["tests"], cells.values["tests"]
    if plain_name(column) != "test_list" and "test_output" in cells.values:
        inputs, outputs = _cases(cells, "tests"), _cases(cells, "test_output")
        if isinstance(inputs, str) and isinstance(outputs, str):
            inputs, outputs = [inputs], [outputs]
        require_pairs(inputs, outputs, column)
        return stdio(inputs, outputs, column)
    if plain_name(column) == "test_input":
        raise BadRow(f"its {column!r} has no outputs beside it. Add them as `test_output`.")
    several = len(cells.paths["tests"]) > 1
    value = joined(value, column) if several else _unwrapped(structure(value, column))
    items = value if isinstance(value, list) else [value]
    if isinstance(value, str):
        return _from_source(value, cells, question)
    if items and all(isinstance(case, dict) for case in items):
        return read_cases(value, cells.text("entry_point").strip(), column)
    if items and all(isinstance(test, str) for test in items):
        return CodeTests(asserts=[_checked(test.strip(), column) for test in items])
    raise BadRow(f"its {column!r} holds no asserts, check function or stdin cases: {brief(value)}.")


def _unwrapped(value: Any) -> Any:
    # Parquet gives every row all the keys that any has, so some are null.
    fields = {k: v for k, v in lower_keys(value).items() if v is not None} if isinstance(value, dict) else {}
    inner = next((fields[name] for name in TEST_WRAPPERS if fields.get(name)), None)
    return value if inner is None or has_cases(fields) else structure_if_any(inner)


def shown_question(question: str, prefix: str, tests: CodeTests, starter: str, shown_tests: int) -> str:
    """The question, with whatever it takes to know the function's name and form."""
    if tests.starter:
        return question.replace(
            tests.starter, f"Complete the following Python function.\n\n{fenced(tests.starter)}"
        )
    if "".join(starter.split()) not in "".join(question.split()):
        question = f"{question.rstrip()}\n\nStart from this code:\n{fenced(starter)}"
    if tests.inputs:
        return question
    owner, _, name = (tests.function or "").rpartition("().")
    if not name or re.search(rf"\b{re.escape(name)}[(`]", prefix + question):
        return question
    # Showing every rewarded assert would let a lookup table pass.
    examples = [test for test in tests.asserts[:-1] if test.startswith("assert")][:shown_tests]
    if examples:
        return f"{question.rstrip()}\nYour code should pass tests such as:\n" + "\n".join(examples)
    if owner:
        return f"{question.rstrip()}\nWrite it as the method `{name}` of a class `{owner}`."
    return f"{question.rstrip()}\nName the function `{name}`."


def code_solution(solution: str, prefix: str, tests: CodeTests) -> str:
    solution = solution.replace("\r\n", "\n")
    if "```" in solution:
        return solution
    if prefix.count("```") % 2:
        return solution.rstrip() + "\n```"
    if re.search(r"^\s*(def|class) ", prefix, re.MULTILINE):
        return solution
    whole = solution if _defines(solution, tests.entry_point) else tests.starter + solution
    return "\n" * bool(prefix) + fenced(whole)


def fenced(code: str) -> str:
    lines = code.lstrip("\n").rstrip()
    return f"```python\n{lines}\n```"


def _defines(source: str, function: str) -> bool:
    return bool(re.search(rf"^def {re.escape(function)}\s*\(", source, re.MULTILINE))


def _from_source(source: str, cells: Cells, question: str) -> CodeTests:
    column = cells.names["tests"]
    body = parse_python(source).body
    called = _CHECK_CALL.search(source)
    entry_point = cells.text("entry_point").strip()
    if called and not entry_point and re.search(r"^def check\(candidate\)", source, re.MULTILINE):
        entry_point = called[1]
    if _defines(source, "check") and entry_point:
        _require_assert(source, column)
        is_starter = _defines(question, entry_point) and _is_python(question)
        return CodeTests(check=source, entry_point=entry_point, starter=question if is_starter else "")
    for name in (node.name for node in body if isinstance(node, ast.FunctionDef)):
        if name.startswith("test") and len(re.findall(rf"\b{name}\b", source)) == 1:
            raise BadRow(f"its {column!r} defines {name} and never calls it. Add the line `{name}()`.")
    preamble = next((i for i, statement in enumerate(body) if not isinstance(statement, _DEFINITIONS)), 0)
    if body and all(isinstance(statement, ast.Assert) for statement in body[preamble:]):
        asserts = [_checked(ast.get_source_segment(source, node) or "", column) for node in body[preamble:]]
        return CodeTests(asserts=asserts, setup="\n".join(map(ast.unparse, body[:preamble])))
    return CodeTests(asserts=[_checked(source, column)])


def _is_python(text: str) -> bool:
    try:
        parse_python(text)
    except BadRow:
        return False
    return True


def _checked(test: str, column: str) -> str:
    """A test that cannot fail would reward every program."""
    body = parse_python(test).body
    _require_assert(test, column)
    if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in body):
        raise BadRow(f"{brief(test)} in {column!r} asserts a tuple, which is always true. Drop its brackets.")
    if all(isinstance(statement, _DEFINITIONS) for statement in body):
        raise BadRow(
            f"a test in {column!r} defines functions and calls none: {brief(test)}. Call them, or for "
            "`check(candidate)` name the function under test in a column `entry_point`."
        )
    return test


def _require_assert(test: str, column: str) -> None:
    if not re.search(r"\b(assert|raise\b)", test):
        raise BadRow(f"a test in {column!r} asserts nothing: {brief(test)}. Write it as an assert statement.")


def _cases(cells: Cells, part: str) -> Any:
    cell = cells.values[part]
    cases = structure(cell, cells.names[part])
    if cases is not cell and not all(isinstance(case, str) for case in cases):
        raise BadRow(
            f"its {cells.names[part]!r} could be one case or several: {brief(cell)}. "
            "Write a list with each case in quotes."
        )
    return cases


def _setup(cells: Cells) -> str:
    if "setup" not in cells.values:
        return ""
    column = cells.names["setup"]
    value = structure(cells.values["setup"], column)
    return "\n".join(as_typed(line, column) for line in (value if isinstance(value, list) else [value]))


def _typing_import(cells: Cells) -> str:
    """LeetCode's starter code says `List[int]` and imports nothing, which would fail honest programs."""
    names = set(re.findall(r"\b(List|Dict|Set|Tuple|Optional|Union)\[", cells.text("starter_code")))
    return f"from typing import {', '.join(sorted(names))}" if names else ""


def _time_limit(cells: Cells) -> float | None:
    if "time_limit" not in cells.values:
        return None
    value = structure_if_any(cells.values["time_limit"])
    seconds = as_number(value)
    if isinstance(value, dict):
        seconds = as_number(value.get("seconds") or 0) + as_number(value.get("nanos") or 0) / 1e9
        # CodeContests writes no time at all where it knows no limit.
        if not seconds:
            return None
    if not 0 < seconds < math.inf:
        raise BadRow(
            f"its {cells.names['time_limit']!r} must be a number of seconds above 0, not {brief(value)}."
        )
    return seconds


def _tolerance(cells: Cells) -> float | None:
    if "tolerance" not in cells.values:
        return None
    value = cells.values["tolerance"]
    if not 0 <= as_number(value) < math.inf:
        raise BadRow(f"its {cells.names['tolerance']!r} must be a number from 0, not {brief(value)}.")
    return as_number(value)


def _checker(cells: Cells) -> str:
    source = cells.text("checker")
    # The name of one of testlib's checkers is valid Python too.
    if source and not ("(" in source and _is_python(source)):
        raise BadRow(
            f"its {cells.names['checker']!r} must be a Python program, not {brief(source)}. Rewrite it, or "
            "compare outputs as they are by setting the dataset's columns.checker=\"''\"."
        )
    return source
