"""Tells a completion's reply from the reasoning before it."""

import re

_OPENS = re.compile("<think(?:ing)?>", re.IGNORECASE)
_CLOSES = re.compile("</think(?:ing)?>", re.IGNORECASE)
_LEFT_OPEN = re.compile(rf"{_OPENS.pattern}\s*$", re.IGNORECASE)


def reply_of(completion: str, prompt: str = "") -> str:
    """What follows the last `</think>`, up to any `<think>` that never closes. The prompt may open one."""
    *reasoning, reply = _CLOSES.split(completion)
    if not reasoning and _LEFT_OPEN.search(prompt):
        return ""
    return _OPENS.split(reply)[0]


def tagged_answer(reply: str) -> str | None:
    """What the last `<answer>` tags hold."""
    _, opened, inside = reply.rpartition("</answer>")[0].rpartition("<answer>")
    return inside if opened else None
