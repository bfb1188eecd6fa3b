"""What each agent is told between turns. No message holds the conversation so far."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from rlx.data.task import Kind
from rlx.errors import RlxError, require
from rlx.plugins import is_reference, require_plugin
from rlx.rewards.config import RUN_TESTS

LEVEL_MODES = ("level_passed", "level_feedback")
MODES = ("auto", "plain", "passed", *LEVEL_MODES, "expert_edits")
_KINDS = {mode: {"function"} for mode in LEVEL_MODES} | {"expert_edits": {"function", "stdio"}}


@dataclass(kw_only=True)
class FeedbackConfig:
    # plain, passed, level_passed, level_feedback or expert_edits. auto: level_feedback, or else passed.
    # Or your own function, as FILE.py:NAME.
    mode: str = "auto"
    # Your function's text is an agent's whole next prompt, as in CoMLRL, and not one more turn of its chat.
    whole_prompt: bool = False
    # The tests that feedback may reveal: the first n, the last -n, or with 0, null or `all` every one.
    sandbox_slice: int | str | None = 1
    # Tests whose source level_feedback shows earn partial credit too, so that hard-coding them pays.
    reward_revealed: bool = False
    # The longest message. A longer one is cut, and keeps its request to revise.
    max_characters: int = 1200

    def check(self, key: str) -> None:
        require_plugin(f"{key}.mode", self.mode, MODES)
        fits = is_reference(self.mode) or not self.whole_prompt
        require(fits, f"{key}.whole_prompt", True, f"false unless {key}.mode is your own function")
        require(
            self.sandbox_slice is None or re.fullmatch(r"all|[+-]?[0-9]{1,9}", str(self.sandbox_slice)),
            f"{key}.sandbox_slice",
            self.sandbox_slice,
            "n for the first n tests, -n for the last n, or all",
        )
        require(self.max_characters >= 200, f"{key}.max_characters", self.max_characters, "at least 200")

    def mode_for(self, kind: Kind, reward: str) -> str:
        if self.mode != "auto":
            return self.mode
        return "level_feedback" if kind == "function" and reward in RUN_TESTS else "passed"

    def revealed_tests(self) -> slice:
        count = 0 if self.sandbox_slice in (None, "all") else int(str(self.sandbox_slice))
        return slice(count, None) if count < 0 else slice(count or None)


def check_fit(cfg: FeedbackConfig, kinds: Collection[str]) -> None:
    """Refuse a mode that has nothing to say about some of the tasks."""
    if unfit := set(kinds) - _KINDS.get(cfg.mode, set(kinds)):
        raise RlxError(
            f"feedback.mode={cfg.mode} is for {' and '.join(sorted(_KINDS[cfg.mode]))} tasks, but the data "
            f"has {' and '.join(sorted(unfit))} tasks. Choose auto, passed or plain."
        )


def message(remarks: str, request: str, cfg: FeedbackConfig) -> str:
    """The remarks, cut to fit, and then the request."""
    # A program's exception or an expert's JSON may hold half of a character, which no tokenizer takes.
    remarks = remarks.encode(errors="replace").decode()
    room = cfg.max_characters - len(request) - 1
    return f"{remarks if len(remarks) <= room else remarks[: room - 3] + '...'}\n{request}"
