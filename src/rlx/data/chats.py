"""A cell as chat turns, be it a list of messages or text in some model's chat template."""

import re
from typing import Any, NamedTuple

from rlx.data.cells import BadRow, as_typed, brief, lower_keys, structure

Turns = list[dict[str, str]]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)


class _Template(NamedTuple):
    # Starts a turn. Its one group is the role.
    header: re.Pattern[str]
    # Ends one.
    footer: re.Pattern[str]
    # Whether a system message stands before the first header, with no header of its own.
    bare_system: bool = False


_BAR = "[|\uff5c]"
_TEMPLATES = [
    _Template(re.compile(header), re.compile(rf"(?:{footer})\s*\Z"), bare_system)
    for header, footer, bare_system in (
        # ChatML: Qwen, SmolLM, SDAR, Dream, Phi-4.
        (r"<\|im_start\|>(\w+)(?:<\|im_sep\|>|\n)?", r"<\|im_end\|>(?:\s*<\|endoftext\|>)?", False),
        # Llama 3 and LLaDA.
        (r"(?:<\|startoftext\|>)?<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*", r"<\|eot_id\|>", False),
        # DeepSeek.
        (rf"<{_BAR}(User|Assistant){_BAR}>", rf"<{_BAR}end[\u2581_ ]of[\u2581_ ]sentence{_BAR}>", True),
        # Gemma.
        (r"<start_of_turn>(\w+)\n?", "<end_of_turn>", False),
        # Phi-3, Zephyr and Tulu.
        (r"<\|(system|user|assistant)\|>\n?", r"<\|end\|>|</s>|<\|endoftext\|>", False),
        # Llama 2 and Mistral.
        (r"(?:<s> ?)?\[(/?INST)\] ?", "</s>", False),
    )
]
_TEMPLATE_ROLES = _ROLES | {"inst": "user", "/inst": "assistant"}
_BEGINNING = re.compile(
    rf"\s*(?:(?:<s>|<bos>|<\|begin_of_text\|>|<{_BAR}begin[\u2581_ ]of[\u2581_ ]sentence{_BAR}>)\s*)*"
)
_SYSTEM_WITHIN = re.compile(r"<<SYS>>(.*?)<</SYS>>", re.DOTALL)
# How some templates open the reply. Like their other markers, it belongs to another model.
_THINKING_SWITCH = re.compile(r"\s*(<think>\s*(</think>\s*)?)?")
# Marks an assistant's turn that a template has closed, so that it cannot be the start of a reply.
FINISHED = "finished"


def chat_turns(value: Any, column: str) -> Turns | None:
    """The cell's messages, or None if it is a plain question."""
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = structure(value, column)
    if isinstance(value, str):
        return _without_template(value, column)
    if not isinstance(value, list):
        return None
    turns = [_turn(item, column) for item in value]
    if turns and turns[-1]["role"] == "user" and (within := _without_template(turns[-1]["content"], column)):
        return within if within[0]["role"] == "system" else turns[:-1] + within
    return turns


def _turn(item: Any, column: str) -> dict[str, str]:
    item = structure(item, column)
    fields = lower_keys(item) if isinstance(item, dict) else {}
    role = _ROLES.get(str(fields.get("role") or fields.get("from")).strip().lower())
    content = fields.get("content", fields.get("value"))
    if role is None or content is None:
        raise BadRow(
            f"each message in {column!r} needs a content and a role (system, user or assistant), "
            f"unlike {brief(item)}."
        )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadRow(f"a message in {column!r} holds something other than text: {brief(content)}.")
        content = "".join(part["text"] for part in content)
    return {"role": role, "content": as_typed(content, column)}


def _without_template(text: str, column: str) -> Turns | None:
    """None for a question that only mentions a template's marker."""
    if "<" not in text and "[INST]" not in text:
        return None
    text = _BEGINNING.sub("", text, count=1)
    for template in _TEMPLATES:
        before, *rest = template.header.split(text)
        ends_prompt = len(rest) >= 4 and _THINKING_SWITCH.fullmatch(rest[-1])
        if rest and (not before or (template.bare_system and ends_prompt)):
            headed = [("system", before), *zip(rest[::2], rest[1::2], strict=True)]
            return _template_turns(template, headed, column)
    return None


def _template_turns(template: _Template, headed: list[tuple[str, str]], column: str) -> Turns:
    turns: Turns = []
    for place, (name, content) in enumerate(headed, 1):
        if (role := _TEMPLATE_ROLES.get(name.lower())) is None:
            raise BadRow(f"its {column!r} has a turn of {name!r}, which is not system, user or assistant.")
        content, closed = template.footer.subn("", content)
        if role == "user" and (system := _SYSTEM_WITHIN.match(content)):
            turns.append({"role": "system", "content": system[1].strip()})
            content = content[system.end() :]
        if role == "assistant" and place == len(headed):
            if not _THINKING_SWITCH.fullmatch(content):
                turns.append({"role": role, "content": content} | ({FINISHED: ""} if closed else {}))
        elif content.strip() or role != "system":
            turns.append({"role": role, "content": content.strip()})
    return turns
