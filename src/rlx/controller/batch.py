"""What the controller hands to a training loop."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlx.trajectory import Completion, EpisodeEnding, Verdict

if TYPE_CHECKING:
    from torch import Tensor

# The version of a position that no weights drew. Padding with 0 would claim that the starting weights did.
NO_VERSION = -1


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One reply. Its prompt begins with the prompt and the tokens of the turn before."""

    prompt_ids: list[int]
    completion: Completion
    text: str
    reward: float
    # What the environment answered.
    observation: str | None


@dataclass(frozen=True, kw_only=True)
class Episode:
    """A graded sample. `input_ids`, `loss_mask`, `logprobs` and `versions` have one entry a token.

    Without an environment it has one turn. `prompt_ids`, `completion` and `text` are the last turn's.
    """

    task_id: str
    prompt_ids: list[int]
    completion: Completion
    text: str
    turns: list[Turn]
    versions: list[int]
    # The sum over its turns. NaN if the grader or the environment failed.
    reward: float
    correct: bool
    verdict: Verdict
    # None without an environment.
    ending: EpisodeEnding | None = None
    # The numbers that the reward or the environment gave beside it, summed over the turns.
    components: dict[str, float] = field(default_factory=dict)

    @property
    def input_ids(self) -> list[int]:
        return self.prompt_ids + self.completion.tokens

    @property
    def loss_mask(self) -> list[int]:
        return [int(version != NO_VERSION and self.verdict != "grader_error") for version in self.versions]

    @property
    def logprobs(self) -> list[float]:
        found: list[float] = []
        for turn in self.turns:
            found += [0.0] * (len(turn.prompt_ids) - len(found)) + turn.completion.logprobs
        return found


class Batch(list[Episode]):
    """Whole groups, one after another."""

    def tensors(self) -> dict[str, "Tensor"]:
        """`rewards` is [episodes]. The rest are [episodes, longest], padded on the right."""
        import torch

        longest = max((len(episode.versions) for episode in self), default=0)

        def padded(rows: list[list[int]] | list[list[float]], fill: int, dtype: torch.dtype) -> "Tensor":
            table = [[*row, *[fill] * (longest - len(row))] for row in rows]
            return torch.tensor(table, dtype=dtype).view(len(self), longest)

        return {
            "input_ids": padded([episode.input_ids for episode in self], 0, torch.long),
            "attention_mask": padded([[1] * len(episode.versions) for episode in self], 0, torch.bool),
            "loss_mask": padded([episode.loss_mask for episode in self], 0, torch.long),
            "logprobs": padded([episode.logprobs for episode in self], 0, torch.float32),
            "versions": padded([episode.versions for episode in self], NO_VERSION, torch.long),
            "rewards": torch.tensor([episode.reward for episode in self], dtype=torch.float32),
        }
