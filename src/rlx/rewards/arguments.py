"""What a reward function is given under each project's convention."""

import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from rlx.rewards.attempt import Attempt
from rlx.rewards.conventions import ARGUMENTS, Parameters

Named = dict[str, Any]


def row_of(attempt: Attempt) -> Named:
    """The task's columns, and for a team each agent's part."""
    if not attempt.team:
        return attempt.task.row
    team = [
        {"name": member.name}
        | dict(zip(ARGUMENTS, (member.prompt, text, member.prompt_ids, member.completion_ids), strict=True))
        for member, text in zip(attempt.team, attempt.completions, strict=True)
    ]
    return _renamed(attempt.task.row, {"team"}) | {"team": team}


def for_rlx(attempt: Attempt, parameters: Parameters) -> tuple[Sequence[Any], Named]:
    """The four arguments by position, or everything by name if the parameters ask for that."""
    row = row_of(attempt)
    four = (attempt.prompt, attempt.completion, attempt.prompt_ids, attempt.completion_ids)
    if parameters.take_positions(row):
        return four, _renamed(row, {*ARGUMENTS, *parameters.slots})
    return (), dict(zip(ARGUMENTS, four, strict=True)) | _renamed(row, {*ARGUMENTS})


def for_verl(attempt: Attempt) -> Named:
    task, row = attempt.task, attempt.task.row
    truths = [_mapping(row.get("reward_model")).get("ground_truth"), task.answer, row.get("ground_truth")]
    named = {
        "data_source": row.get("data_source", task.dataset or "dataset"),
        "solution_str": attempt.completion,
        # verl counts the prompt and each reply, and the observations between replies.
        "extra_info": _mapping(row.get("extra_info")) | {"num_turns": 2 * (attempt.turn + 1)},
    }
    # Left out if there is none, so that a function that needs it fails instead of comparing with None.
    truth = next((truth for truth in truths if truth is not None), None)
    return named if truth is None else named | {"ground_truth": truth}


def for_verl_batch(attempts: Sequence[Attempt]) -> Named:
    each = [for_verl(attempt) for attempt in attempts]
    return {f"{name}s": [named[name] for named in each] for name in each[0]}


def for_trl(attempts: Sequence[Attempt], *, chat: bool) -> Named:
    """The attempts share a task. With `chat`, prompts and completions are lists of messages."""
    task, rows = attempts[0].task, list(map(row_of, attempts))
    prompt = task.messages if chat else task.question
    own = task.row.get("prompt")
    if isinstance(own, list if chat else str) and not task.own_prompt:
        prompt = own
    texts = [attempt.completion for attempt in attempts]
    columns = {name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
    return columns | {
        "prompts": [prompt] * len(attempts),
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if chat else texts,
        "completion_ids": [attempt.completion_ids for attempt in attempts],
        "trainer_state": SimpleNamespace(global_step=attempts[0].epoch),
    }


def for_comlrl(attempt: Attempt) -> tuple[Sequence[Any], Named]:
    return [[text] for text in attempt.completions], {"batch_items": [attempt.task.row]}


def _mapping(cell: object) -> Named:
    """A CSV file holds a nested column as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        cell = json.loads(cell)
    return cell if isinstance(cell, dict) else {}


def _renamed(row: Named, taken: set[str]) -> Named:
    columns = {}
    for name, value in row.items():
        if name in taken:
            while name in taken or name in row:
                name = f"row_{name}"
        columns[name] = value
    return columns
