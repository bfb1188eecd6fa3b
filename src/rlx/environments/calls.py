"""Tool calls as text, in the Hermes form that Qwen and SDAR know: JSON between <tool_call> tags."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlx.environments.step import Message

TAGS = "<tool_call></tool_call>"
_FORM = '<tool_call>\n{"name": NAME, "arguments": {ARGUMENT: VALUE}}\n</tool_call>'
_TAG = re.compile(r"<tool_call>\s*|<think>.*?(?:</think>|\Z)|</think>", re.DOTALL)
_CLOSING = re.compile(r"\s*</tool_call>")
# Models often write a program's line ends as they are.
_JSON = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class MalformedCall(NamedTuple):
    problem: str


def read_calls(text: str) -> list[Call | MalformedCall]:
    """In order. A call that the model only considers in its reasoning is none."""
    found: list[Call | MalformedCall] = []
    end = 0
    while tag := _TAG.search(text, end):
        end = tag.end()
        if not tag[0].startswith("<tool_call>"):
            # A lone </think> ends reasoning that the prompt opened.
            found = [] if tag[0] == "</think>" else found
            continue
        try:
            # Not up to the next tag, which an argument may spell out.
            value, end = _JSON.raw_decode(text, end)
            found.append(_call(value, is_closed=bool(_CLOSING.match(text, end))))
        except (ValueError, RecursionError) as error:
            found.append(MalformedCall(f"the call cannot be read ({getattr(error, 'msg', error)})"))
    return found


def _call(value: Any, is_closed: bool) -> Call:
    if not is_closed:
        raise ValueError("</tool_call> must follow its JSON")
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError('it has no "name"')
    if unknown := value.keys() - {"name", "arguments"}:
        raise ValueError(f'it must have only "name" and "arguments", and has {json.dumps(min(unknown))}')
    arguments = value.get("arguments", {})
    # OpenAI's form quotes them once more.
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError('its "arguments" must be an object')
    return Call(value["name"], arguments)


def with_tool_list(
    messages: Sequence[dict[str, str]], schemas: Sequence[dict[str, Any]], system: str | None
) -> list[dict[str, str]]:
    """For a format that knows no tools. `system` serves where the messages have no system turn."""
    listed = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    text = f"You can use these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{_FORM}"
    if messages[0]["role"] == "system":
        system, messages = messages[0]["content"], messages[1:]
    return [{"role": "system", "content": f"{system}\n\n{text}" if system else text}, *messages]


def results_as_text(results: Sequence[Message]) -> str:
    """One user's turn, for a format that knows no tools."""
    return "\n".join(f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)
