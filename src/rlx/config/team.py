"""The agents of a run. A run without a team has one."""

from dataclasses import dataclass, field, replace
from typing import Any

from rlx.config.changes import changed, require_label
from rlx.errors import require, require_choice
from rlx.models.config import QUESTION, Instructions, ModelConfig
from rlx.models.prompts import Role
from rlx.sampling.decoding import Decoding
from rlx.training.config import TrainerConfig

LONE = "policy"
_KEYS = ("preset", "model", "decoding", "trainer", "role", "solution")
# The trainer's settings that a model chooses, and that may therefore differ between agents.
AGENT_SETTINGS = ("shrink", "post_num")
# Where a preset leaves its model's choice of them. It is no part of a run's identity.
PRESET_TRAINER = "preset_trainer"
METRIC_GROUPS = ("value", "judge", "expert", "reward_model", "verdict", "components")
# These name other models' folders, or other metrics under train/.
_TAKEN = (LONE, *METRIC_GROUPS)

# What agents of these names are asked on a function task, unless they have a role of their own.
_ROLES = {
    "aux": (
        "A teammate has been given this task:\n\n{question}\n\nDo not write `{entry_point}` yourself. Write "
        "a helper for it: one function named `aux` that returns something useful. Put it in one ```python "
        "code block, with no tests or examples."
    ),
    "main": (
        "{question}\n\nWrite `{entry_point}`. A teammate is writing a helper named `aux`, which you may call "
        "but must not define. Put your function in one ```python code block, with no tests or examples."
    ),
}


@dataclass(frozen=True)
class Agent:
    name: str
    model: ModelConfig
    decoding: Decoding
    # The column that holds its solutions for supervised training. None takes the task's own.
    solution: str | None = None

    @property
    def folder(self) -> str:
        """Where it lies in a checkpoint: a lone agent at the top."""
        return "" if self.name == LONE else self.name

    @property
    def key(self) -> str:
        """What its settings' keys begin with."""
        return "" if self.name == LONE else f"team.agents.{self.name}."


@dataclass(kw_only=True)
class TeamConfig:
    # Agents by name, in order. Each may have `preset`, `model`, `decoding`, `trainer`, `role` and `solution`.
    agents: dict[str, Any] = field(default_factory=dict)
    # Which completions are graded together: `aligned` pairs equal indices, `cross` takes every combination.
    joint: str = "aligned"

    def check(self, key: str = "team") -> None:
        require_choice(f"{key}.joint", self.joint, ("aligned", "cross"))
        for name, entry in self.agents.items():
            require_label(f"{key}.agents", name)
            free = name not in _TAKEN and not name.isdigit()
            require(free, f"{key}.agents", name, f"a name other than a number, {', '.join(_TAKEN)}")
            valid = entry is None or (isinstance(entry, dict) and entry.keys() <= {*_KEYS, PRESET_TRAINER})
            require(valid, f"{key}.agents.{name}", entry, f"a mapping with keys among {', '.join(_KEYS)}")
            own = self.trainer_changes(name)
            valid = isinstance(own, dict) and own.keys() <= set(AGENT_SETTINGS)
            expected = f"a mapping with keys among {', '.join(AGENT_SETTINGS)}, since agents share the rest"
            require(valid, f"{key}.agents.{name}.trainer", own, expected)

    def trainer_changes(self, name: str) -> dict[str, Any]:
        """The trainer's settings that the user gave to this agent alone."""
        return (self.agents.get(name) or {}).get("trainer", {})

    def trainer_for(self, name: str, shared: TrainerConfig) -> TrainerConfig:
        preset = (self.agents.get(name) or {}).get(PRESET_TRAINER, {})
        return changed(shared, preset | self.trainer_changes(name), f"team.agents.{name}.trainer")

    def members(self, model: ModelConfig, decoding: Decoding, wanted: bool) -> list[Agent]:
        """`wanted` says that the trainer is one for teams."""
        entries = {name: entry for name, entry in self.agents.items() if entry is not None}
        if wanted and entries.keys() <= _ROLES.keys():
            entries = {name: entries.get(name, {}) for name in _ROLES}
        if not entries:
            return [Agent(LONE, model, decoding)]
        require(len(entries) >= 2, "team.agents", list(entries), "two agents or more")
        return [_agent(name, entry, model, decoding) for name, entry in entries.items()]


def _agent(name: str, entry: dict[str, Any], model: ModelConfig, decoding: Decoding) -> Agent:
    key = f"team.agents.{name}"
    model = changed(model, entry.get("model", {}), f"{key}.model")
    instructions, role, solution = model.prompt.instructions, entry.get("role"), entry.get("solution")
    if role is not None:
        require(isinstance(role, str) and QUESTION in role, f"{key}.role", role, f"a text with {QUESTION}")
        instructions = Instructions(**dict.fromkeys(vars(instructions), Role(role)))
    elif name in _ROLES:
        instructions = replace(instructions, function=Role(_ROLES[name]))
    require(isinstance(solution, str | None), f"{key}.solution", solution, "the name of a column")
    model = replace(model, prompt=replace(model.prompt, instructions=instructions))
    return Agent(name, model, changed(decoding, entry.get("decoding", {}), f"{key}.decoding"), solution)
