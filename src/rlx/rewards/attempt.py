"""What a reward is given."""

from dataclasses import dataclass

from rlx.data.task import Task


@dataclass(frozen=True)
class Attempt:
    task: Task
    prompt: str
    # What the policy generated, without the task's prefix.
    text: str
    prompt_ids: list[int]
    completion_ids: list[int]
    # Whether it ran into the token limit.
    truncated: bool

    @property
    def completion(self) -> str:
        return self.task.prefix + self.text
