"""A row's preference pair, in the plain and conversational forms of TRL's datasets."""

import os
import re
from dataclasses import dataclass

from rlx.data.cells import BadRow, as_typed, is_blank
from rlx.data.chats import Turns, chat_turns
from rlx.data.columns import Cells

_SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class Pair:
    chosen: str
    rejected: str
    # The turns that both sides begin with.
    prompt: Turns

    def prompt_after(self, earlier: Turns) -> Turns:
        """A chat in the question's column may repeat the pair's turns, lead up to them, or both."""
        if earlier and earlier[-1]["role"] == "assistant" and earlier[-2:-1] == self.prompt[-1:]:
            earlier = earlier[:-1]
        if earlier == self.prompt[-len(earlier) :]:
            return self.prompt
        repeated = max(n for n in range(len(earlier) + 1) if earlier[len(earlier) - n :] == self.prompt[:n])
        return earlier + self.prompt[repeated:]


def read_pair(cells: Cells, key: str) -> Pair | None:
    """None unless the row has both columns, since either alone may mean something else."""
    if not all(side in cells.names for side in _SIDES):
        cells.forget(*_SIDES)
        return None
    try:
        (prompt, chosen), (other_prompt, rejected) = (_read_side(cells, side) for side in _SIDES)
    except BadRow as cause:
        raise BadRow(f"{cause} If it holds no pair, set {key}.columns.chosen=\"''\".") from cause
    columns = " and ".join(repr(cells.names[side]) for side in _SIDES)
    if prompt != other_prompt:
        raise BadRow(f"its {columns} differ before their last replies. Give both the same earlier turns.")
    if prompt or "question" in cells.names:
        return Pair(chosen, rejected, prompt)
    cut = _end_of_shared_words(chosen, rejected)
    if is_blank(chosen[:cut]):
        raise BadRow(
            f"it has no question column, and its {columns} do not begin with the same prompt. "
            f"Set {key}.columns.question=NAME."
        )
    return Pair(chosen[cut:], rejected[cut:], [{"role": "user", "content": chosen[:cut]}])


def _read_side(cells: Cells, side: str) -> tuple[Turns, str]:
    """The turns before the reply, and the reply."""
    column = cells.names[side]
    if side not in cells.values:
        raise BadRow(f"its {column!r} is empty. Fill it in or remove the row.")
    value = cells.values[side]
    turns = chat_turns([value] if isinstance(value, dict) else value, column)
    if turns is None:
        return [], as_typed(value, column)
    if not turns or turns[-1]["role"] != "assistant" or is_blank(turns[-1]["content"]):
        raise BadRow(f"its {column!r} must end with the assistant's reply.")
    return turns[:-1], turns[-1]["content"]


def _end_of_shared_words(chosen: str, rejected: str) -> int:
    """The space after the prompt goes with the replies, as tokenizers have it. Each keeps a word."""
    shared = os.path.commonprefix([chosen.rstrip(), rejected.rstrip()])  # noqa: RUF071
    spaces = [match.start() for match in re.finditer(r"\s+", shared)]
    # Some scripts have no spaces.
    return spaces[-1] if spaces else min(len(shared), len(chosen) - 1, len(rejected) - 1)
