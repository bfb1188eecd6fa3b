"""What a user's environment is given, and what it returns."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

# A chat message has a `role` and a text as `content`. The chat template may read more, such as `name`.
Message: TypeAlias = Mapping[str, Any]
Observation: TypeAlias = str | Sequence[Message] | None
Speaker = Literal["user", "tool", "assistant"]


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply of the model."""

    # What the model reads next: text, or chat messages.
    observation: Observation = None
    # An episode's return is the sum of these.
    reward: float = 0.0
    done: bool = False
    # Summed over the episode, and logged as train/components/NAME.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # Whose words a text is: a user's turn, a tool's result, or with `assistant` more of the same reply.
    role: Speaker = "user"
    # Whether the episode counts as solved. Unless a step says, it does if its return reaches
    # `reward.correct_at`.
    correct: bool | None = None


@dataclass(frozen=True)
class ToolOffer:
    """In place of a first prompt: the task's own, with tools that the model may call."""

    # As `transformers.utils.get_json_schema` makes them.
    schemas: list[dict[str, Any]]
    # Added to the prompt's last message.
    appended: str = ""


@dataclass(frozen=True)
class Outcome:
    """What a TRL environment's `close` gives, since it is scored once, however its episode ended."""

    reward: float
    # Its attributes as Python literals, for the run's reward to read.
    state: dict[str, str] | None


class Environment(Protocol):
    """A new one is made for each episode. If it has a `close()`, that is called at the end."""

    def reset(self, row: dict[str, Any], seed: int) -> Observation | ToolOffer | Awaitable[Observation]:
        """The first prompt, or None for the task's own. The episodes of a group share their seed."""

    def step(self, text: str) -> Step | Awaitable[Step]: ...
