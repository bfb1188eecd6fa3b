"""What a reward is given."""

from dataclasses import dataclass

from rlx.data.task import Task


@dataclass(frozen=True)
class Member:
    """One agent's part in a team's attempt."""

    name: str
    prompt: str
    text: str
    prompt_ids: list[int]
    completion_ids: list[int]


@dataclass(frozen=True)
class Attempt:
    """For a team, the prompt, text and ids are the last agent's."""

    task: Task
    prompt: str
    # What the policy generated, without the task's prefix.
    text: str
    prompt_ids: list[int]
    completion_ids: list[int]
    # Whether it, or any member of the team, ran into the token limit.
    truncated: bool
    # Every member in order, the last included. Empty for a lone agent.
    team: tuple[Member, ...] = ()
    epoch: int = 0
    # Counted from 0.
    turn: int = 0
    # Set by the grader. For feedback: run these tests alone.
    revealed: slice | None = None
    # Likewise. For a reward: these tests earn no partial credit.
    unpaid: slice | None = None

    @property
    def completion(self) -> str:
        return self.task.prefix + self.text

    @property
    def completions(self) -> list[str]:
        """Each agent's. The task's prefix starts only the last one's turn."""
        return [*(member.text for member in self.team[:-1]), self.completion]
