"""The user's own prompt for a row: `dataset.prompt` as a template, or as a function."""

import copy
import json
from typing import Any

from rlx import plugins
from rlx.data.cells import BadRow, as_typed, brief, is_blank, is_scalar
from rlx.data.chats import Turns, chat_turns
from rlx.data.columns import ABSENT, follow, paths_to
from rlx.data.config import DatasetConfig
from rlx.data.records import Row
from rlx.data.template import Slot, is_template, named_columns, parse
from rlx.errors import RlxError

QUESTION = "question"


class OwnPrompt:
    def __init__(self, cfg: DatasetConfig, key: str) -> None:
        assert cfg.prompt is not None
        self.key = f"{key}.prompt"
        self._template = cfg.prompt if is_template(cfg.prompt) else ""
        self._names = named_columns(self._template)
        self._function = None
        if not self._template:
            self._function = plugins.load(self.key, cfg.prompt, options=cfg.prompt_options, arguments=["row"])

    @property
    def needs_question(self) -> bool:
        return QUESTION in self._names

    def columns(self, row: Row) -> set[str]:
        """Those that it shows by itself. A function may show any."""
        if self._function:
            return set(row)
        return {path[0] for name in self._names if name != QUESTION for path in paths_to(name, list(row))}

    def turns(self, row: Row, usual: Turns, shown: dict[str, str]) -> Turns:
        """`usual` is the conversation without this prompt, and `shown` has a text for some of the columns."""
        if self._function:
            made, earlier = self._call(row), [turn for turn in usual if turn["role"] == "system"]
        else:
            shown = shown | ({QUESTION: usual[-1]["content"]} if usual else {})
            pieces = (p if isinstance(p, str) else self._fill(p, row, shown) for p in parse(self._template))
            made, earlier = "".join(pieces), usual[:-1]
        return chat_turns(made, self.key) or [*earlier, {"role": "user", "content": made}]

    def _call(self, row: Row) -> Any:
        assert self._function
        try:
            # A copy, since formatters often change their row, and the reward must see the original.
            made = self._function(copy.deepcopy(row))
        except RlxError as error:
            raise BadRow(f"{str(error).rstrip('.')}. Correct the function or the row.") from error
        if not isinstance(made, str | list) or is_blank(made):
            problem = f"returned {brief(made)}. It must return text, or a list of chat messages."
            raise BadRow(str(self._function.error(problem)))
        return made

    def _fill(self, slot: Slot, row: Row, shown: dict[str, str]) -> str:
        name = slot.column
        paths = [(name,)] if name in row else paths_to(name, list(row))
        value = follow(row, paths[0]) if paths else ABSENT
        known = name in shown or value is not ABSENT
        if slot.after_command and known:
            # Filling in \boxed{answer} would give the answer away.
            raise BadRow(
                f"{slot.text} follows a LaTeX command in {self.key}, and is also a column. Write "
                f"{{{slot.text}}} to keep it as text, or {{{{{slot.text}}}}} for its value in braces."
            )
        if slot.after_command:
            return slot.text
        if not known:
            raise BadRow(
                f"{self.key} has {slot.text}, which is not one of its columns ({', '.join(row)}). "
                f"Correct the name, or write {{{slot.text}}} to keep it as text."
            )
        if name in shown or (len(paths[0]) == 1 and (name := paths[0][0]) in shown):
            return shown[name]
        if value is None or value != value:
            return ""
        return as_typed(value, name) if is_scalar(value) else json.dumps(value, ensure_ascii=False)
