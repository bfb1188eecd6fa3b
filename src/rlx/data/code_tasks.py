"""The tests of a programming task, and what its question must show of them."""

import ast
import math
import re
from dataclasses import replace
from typing import Any

from rlx.data.cells import as_typed, lower_keys, parse_python, structure
from rlx.data.columns import BadRow, Cells, brief, plain_name
from rlx.data.task import CodeTests

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def read_tests(cells: Cells, question: str) -> CodeTests:
    column = cells.names["tests"]
    value = structure(cells.values["tests"], column)
    if plain_name(column) != "test_list" and "test_output" in cells.values:
        tests = _stdio(_cases(cells, "tests"), _cases(cells, "test_output"), column)
    elif plain_name(column) == "test_input":
        raise BadRow(f"its {column!r} has no outputs beside it. Add them as `test_output`.")
    elif isinstance(value, str):
        tests = _from_source(value, cells, question)
    elif isinstance(value, dict):
        fields = lower_keys(value)
        _refuse_calls(fields, column)
        tests = _stdio(fields.get("inputs"), fields.get("outputs"), column)
    elif isinstance(value, list) and value and all(isinstance(case, dict) for case in value):
        cases = [lower_keys(case) for case in value]
        for case in cases:
            _refuse_calls(case, column)
        tests = _stdio([case.get("input") for case in cases], [case.get("output") for case in cases], column)
    elif isinstance(value, list) and value and all(isinstance(test, str) for test in value):
        tests = CodeTests(asserts=[_checked(test.strip(), column) for test in value])
    else:
        raise BadRow(f"its {column!r} holds no asserts, check function or stdin cases: {brief(value)}.")
    setup = "\n".join(filter(None, [_typing_import(cells), _setup(cells), tests.setup]))
    return replace(tests, setup=setup, time_limit=_time_limit(cells))


def shown_question(question: str, prefix: str, tests: CodeTests, cells: Cells, shown_tests: int) -> str:
    """The question, with whatever it takes to know the function's name and form."""
    if tests.starter:
        return f"Complete the following Python function.\n\n{fenced(tests.starter)}"
    if starter := cells.text("starter_code"):
        question = f"{question.rstrip()}\n\nStart from this code:\n{fenced(starter)}"
    if tests.inputs:
        return question
    name = tests.function
    if name is None or re.search(rf"\b{re.escape(name)}[(`]", prefix + question):
        return question
    # Showing every rewarded assert would let a lookup table pass.
    examples = [test for test in tests.asserts[:-1] if test.startswith("assert")][:shown_tests]
    if examples:
        return f"{question.rstrip()}\nYour code should pass tests such as:\n" + "\n".join(examples)
    return f"{question.rstrip()}\nName the function `{name}`."


def code_solution(solution: str, prefix: str, tests: CodeTests) -> str:
    solution = solution.replace("\r\n", "\n")
    if "```" in solution:
        return solution
    if prefix:
        return solution.rstrip() + "\n```" if prefix.count("```") % 2 else solution
    return fenced(solution if _defines(solution, tests.entry_point) else tests.starter + solution)


def fenced(code: str) -> str:
    lines = code.lstrip("\n").rstrip()
    return f"```python\n{lines}\n```"


def _defines(source: str, function: str) -> bool:
    return bool(re.search(rf"^def {re.escape(function)}\s*\(", source, re.MULTILINE))


def _from_source(source: str, cells: Cells, question: str) -> CodeTests:
    column = cells.names["tests"]
    body = parse_python(source).body
    entry_point = cells.text("entry_point").strip()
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


def _refuse_calls(fields: dict[str, Any], column: str) -> None:
    if fields.get("fn_name") or "func" in str(fields.get("type") or fields.get("testtype")):
        raise BadRow(
            f"its {column!r} holds a function's arguments, not standard input. Write them as asserts."
        )


def _cases(cells: Cells, part: str) -> Any:
    cell = cells.values[part]
    cases = structure(cell, cells.names[part])
    if cases is not cell and not all(isinstance(case, str) for case in cases):
        raise BadRow(
            f"its {cells.names[part]!r} could be one case or several: {brief(cell)}. "
            "Write a list with each case in quotes."
        )
    return cases


def _stdio(inputs: Any, outputs: Any, column: str) -> CodeTests:
    if isinstance(inputs, str) and isinstance(outputs, str):
        inputs, outputs = [inputs], [outputs]
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise BadRow(f"its {column!r} needs a list of inputs and a list of outputs, neither empty.")
    if len(inputs) != len(outputs):
        raise BadRow(f"its tests have {len(inputs)} inputs but {len(outputs)} outputs. Make them pairs.")
    return CodeTests(
        inputs=[as_typed(text, column) for text in inputs],
        outputs=[as_typed(text, column) for text in outputs],
    )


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
    value = cells.values["time_limit"]
    problem = f"its {cells.names['time_limit']!r} must be a number of seconds above 0, not {brief(value)}."
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRow(problem) from error
    if not 0 < seconds < math.inf:
        raise BadRow(problem)
    return seconds
