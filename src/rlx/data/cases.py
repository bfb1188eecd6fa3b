"""Tests that are given as data: standard input and output, or a function's arguments and result."""

import json
from typing import Any

from rlx.data.cells import BadRow, as_typed, brief, lower_keys, structure_if_any
from rlx.data.task import CodeTests

# The keys of the inputs and of the outputs, in an object of two lists or in each case of a list.
_KEYS = (("inputs", "outputs"), ("input", "output"))
_FUNCTION_KEYS = ("fn_name", "func_name")
_TYPE_KEYS = ("type", "testtype")


def has_cases(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and _keys(lower_keys(first)) is not None


def read_cases(value: dict[str, Any] | list[dict[str, Any]], function: str, column: str) -> CodeTests:
    """`function` is the one that the row names elsewhere, if any."""
    groups = list(map(lower_keys, value if isinstance(value, list) else [value]))
    inputs: list[Any] = []
    outputs: list[Any] = []
    for group in groups:
        pair: list[Any] = [group.get(name) for name in _keys(group) or _KEYS[0]]
        given, expected = pair
        if isinstance(value, list) or (isinstance(given, str) and isinstance(expected, str)):
            given, expected = [given], [expected]
        require_pairs(given, expected, column)
        inputs += given
        outputs += expected
    named = next(filter(None, map(_function_of, groups)), "")
    types = {str(group.get(name)) for group in groups for name in _TYPE_KEYS}
    if not named and not any("func" in each for each in types):
        return stdio(inputs, outputs, column)
    if not (named or function).isidentifier():
        raise BadRow(f"its {column!r} holds a function's arguments. Name the function in `fn_name`.")
    return _calls(inputs, outputs, named or function, column)


def stdio(inputs: list[Any], outputs: list[Any], column: str) -> CodeTests:
    return CodeTests(
        inputs=[_lines(each, column) for each in inputs], outputs=[_lines(each, column) for each in outputs]
    )


def require_pairs(inputs: Any, outputs: Any, column: str) -> None:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise BadRow(f"its {column!r} needs a list of inputs and a list of outputs, neither empty.")
    if len(inputs) != len(outputs):
        raise BadRow(f"its tests have {len(inputs)} inputs but {len(outputs)} outputs. Make them pairs.")


def joined(groups: list[Any], column: str) -> list[dict[str, Any]]:
    """The cases of several columns as one list. Some of them may have none."""
    cases = []
    for group in filter(None, map(structure_if_any, groups)):
        if not has_cases(group):
            raise BadRow(f"its {column!r} must hold inputs and outputs, not {brief(group)}.")
        if isinstance(group, list):
            cases += group
            continue
        fields = lower_keys(group)
        inputs, outputs = (fields[name] for name in _keys(fields) or ())
        if inputs or outputs:
            require_pairs(inputs, outputs, column)
            cases += [{"input": given, "output": due} for given, due in zip(inputs, outputs, strict=True)]
    return cases


def _keys(fields: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in _KEYS if set(pair) <= fields.keys()), None)


def _function_of(fields: dict[str, Any]) -> str:
    metadata = structure_if_any(fields.get("metadata"))
    fields = (metadata if isinstance(metadata, dict) else {}) | fields
    return next((str(fields[name]).strip() for name in _FUNCTION_KEYS if fields.get(name)), "")


def _lines(value: Any, column: str) -> str:
    if isinstance(value, list):
        return "".join(as_typed(line, column).removesuffix("\n") + "\n" for line in value)
    return as_typed(value, column)


def _calls(inputs: list[Any], outputs: list[Any], function: str, column: str) -> CodeTests:
    if all(isinstance(each, str) for each in (*inputs, *outputs)):
        # LiveCodeBench writes each argument as a line of JSON, and the result likewise.
        inputs = [[_json(line, column) for line in text.split("\n") if line.strip()] for text in inputs]
        outputs = [_json(text, column) for text in outputs]
    elif not all(isinstance(arguments, list) for arguments in inputs):
        raise BadRow(f"each input in its {column!r} must be a list of the arguments of {function}.")
    elif all(isinstance(result, list) and len(result) == 1 for result in outputs):
        # APPS wraps results in a list, though not in all of its tasks.
        outputs = [result for [result] in outputs]
    try:
        calls, returns = ([json.dumps(each) for each in side] for side in (inputs, outputs))
    except (TypeError, ValueError) as error:
        raise BadRow(f"its {column!r} holds a value that JSON does not have ({error}).") from error
    return CodeTests(entry_point=function, calls=calls, returns=returns)


def _json(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(
            f"its {column!r} holds a function's arguments or result as {brief(text)}, which is not JSON."
        ) from error
