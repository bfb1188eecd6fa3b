"""Feedback from another model: what it is asked, and how its edits reach each agent."""

import json
import re
from typing import Any

from rlx.rewards.attempt import Attempt
from rlx.rewards.feedback import FeedbackConfig, message

# How often to ask before giving `no_edits`.
TRIES = 3

_NO_EDITS = "A reviewer had no edits for you. Check your code, and write it again in full."
_REQUEST = "Revise your code, and write it again in full."


def expert_question(attempt: Attempt) -> str:
    """The problem as the agents saw it, and what they wrote. Nothing of the task's tests or the grade."""
    names = _names(attempt)
    shape = json.dumps({name: f"edits for {name}" for name in names})
    return "\n\n".join(
        [
            "Review this attempt at a programming problem."
            + (" Its parts have different authors, and run in order as one program." if attempt.team else ""),
            f"Problem:\n{attempt.task.question}",
            *(f"Written by {name}:\n{text}" for name, text in zip(names, attempt.completions, strict=True)),
            "Say briefly what each author should change to make the program correct, or give an empty text "
            f"if nothing. Reply with one JSON object of this shape:\n{shape}",
        ]
    )


def read_edits(reply: str, attempt: Attempt, cfg: FeedbackConfig | None = None) -> list[str] | None:
    """Each agent's message, with its own edits alone. None if the reply has no such JSON object."""
    names = _names(attempt)
    edits = _last_object(reply.rpartition("</think>")[2], names)
    # A weak model copies the shape that it was shown.
    if edits is None or any(edits[name] == f"edits for {name}" for name in names):
        return None
    texts = [_as_text(edits[name]) for name in names]
    return [
        message(f"A reviewer suggests:\n{text}", _REQUEST, cfg or FeedbackConfig()) if text else _NO_EDITS
        for text in texts
    ]


def no_edits(attempt: Attempt) -> list[str]:
    """Each agent's message when no reply could be read."""
    return [_NO_EDITS for _ in _names(attempt)]


def _names(attempt: Attempt) -> list[str]:
    return [member.name for member in attempt.team] or ["main"]


def _last_object(reply: str, keys: list[str]) -> dict[str, Any] | None:
    # Not strict, since models break lines inside strings.
    decoder = json.JSONDecoder(strict=False)
    for start in reversed([match.start() for match in re.finditer(r'\{\s*"', reply)]):
        try:
            found, _ = decoder.raw_decode(reply, start)
        except (ValueError, RecursionError):
            continue
        if all(key in found for key in keys):
            return dict(found)
    return None


def _as_text(edits: Any) -> str:
    if isinstance(edits, list):
        return "\n".join(filter(None, map(_as_text, edits)))
    if isinstance(edits, str):
        return edits.strip()
    return json.dumps(edits, ensure_ascii=False) if edits else ""
