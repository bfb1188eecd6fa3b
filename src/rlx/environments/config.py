"""Settings of the environment that episodes are played in."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from rlx.errors import RlxError, require, require_at_least, require_choice
from rlx.plugins import is_reference, read, require_plugin

NAMES = ("none", "python", "tools", "trl", "openenv")
# The settings that only some kinds read.
_READ_BY = {
    "factory": ("python", "trl"),
    "options": ("python", "trl", "openenv"),
    "tools": ("tools", "trl"),
    **dict.fromkeys(("url", "action_field", "observation_field", "reset_columns"), ("openenv",)),
}
_URL = re.compile(r"https?://[^\s@?#/]+(/[^\s?#]*)?")
# These never change an episode, so a run's identity leaves them out.
ENVIRONMENT_RESOURCE_KEYS = ("deadline", "lockstep")


@dataclass(kw_only=True)
class EnvironmentConfig:
    # With `none`, a task gets one reply, which the reward grades.
    name: str = "none"
    # For name=python or trl: your class, as FILE.py:NAME or package.module:NAME.
    factory: str | None = None
    # Its keyword arguments, given as +environment.options.NAME=VALUE. For openenv: its reset's.
    options: dict[str, Any] = field(default_factory=dict)
    # What the model may call: `python`, and typed, documented functions as FILE.py:NAME.
    tools: list[str] = field(default_factory=list)
    # A tool's exceptions that the model caused and gets to read. Any other fails the episode.
    model_errors: list[str] = field(
        default_factory=lambda: ["ValueError", "ArithmeticError", "LookupError", "SyntaxError"]
    )
    # The most tool calls that one reply may make.
    max_calls: int = 8
    # For name=openenv: the server, as http://HOST:PORT.
    url: str | None = None
    # The action's field that takes the reply. None: its only field, or else the reply is the action's JSON.
    action_field: str | None = None
    # The observation's field that the model reads. None: its only field, or else all of them as JSON.
    observation_field: str | None = None
    # The task's columns that the server's reset is given.
    reset_columns: list[str] = field(default_factory=list)
    # An episode is cut off after this many replies.
    max_turns: int = 8
    # And where its prompt, replies and observations together reach this many tokens.
    max_tokens: int = 4096
    # A longer observation loses its middle.
    max_observation_characters: int = 4000
    # The run's reward also grades an episode's last reply, which adds to that step's reward.
    grade_last_reply: bool = False
    # Seconds for one call of `reset`, `step` or `close`.
    deadline: float = 30.0
    # All episodes take each turn together. That is slower, and a repeated run gives the same bits.
    lockstep: bool = False

    @property
    def enabled(self) -> bool:
        return self.name != "none"

    @property
    def uses_reward(self) -> bool:
        return not self.enabled or self.grade_last_reply

    def check(self, key: str) -> None:
        require_choice(f"{key}.name", self.name, NAMES)
        for name, kinds in _READ_BY.items():
            if getattr(self, name) and self.name not in kinds:
                raise RlxError(f"{key}.{name} would not be used. Add {key}={kinds[0]}.")
        if self.name in ("python", "trl"):
            expected = "your class, as FILE.py:NAME or package.module:NAME"
            require(is_reference(self.factory), f"{key}.factory", self.factory, expected)
        elif self.name == "tools":
            require(self.tools, f"{key}.tools", self.tools, "a list such as [python,FILE.py:NAME]")
            require(self.grade_last_reply, f"{key}.grade_last_reply", False, "true, since tools pay nothing")
        elif self.name == "openenv" and not _URL.fullmatch(self.url or ""):
            # Without its value, which may hold a password.
            raise RlxError(f"{key}.url must be the server's http://HOST:PORT, without a password or query.")
        for tool in self.tools:
            require_plugin(f"{key}.tools", tool, ["python"])
        require_at_least(1, self, key, "max_turns", "max_tokens", "max_observation_characters", "max_calls")
        require(0 < self.deadline < math.inf, f"{key}.deadline", self.deadline, "above 0")


def read_sources(cfg: EnvironmentConfig) -> dict[str, str]:
    """The text of each file that `cfg` names, and of what those import from their folders, by path."""
    sources = read("environment.factory", cfg.factory or "")
    for tool in cfg.tools:
        sources |= read("environment.tools", tool)
    return sources
