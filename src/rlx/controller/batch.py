"""What the controller hands to a training loop."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlx.trajectory import Completion, Verdict

if TYPE_CHECKING:
    from torch import Tensor

# The version of a position that no weights drew. Padding with 0 would claim that the starting weights did.
NO_VERSION = -1


@dataclass(frozen=True, kw_only=True)
class Episode:
    """A graded trajectory. `input_ids`, `loss_mask`, `logprobs` and `versions` have one entry a token."""

    task_id: str
    prompt_ids: list[int]
    completion: Completion
    text: str
    versions: list[int]
    # NaN if the grader failed.
    reward: float
    correct: bool
    verdict: Verdict

    @property
    def input_ids(self) -> list[int]:
        return self.prompt_ids + self.completion.tokens

    @property
    def loss_mask(self) -> list[int]:
        return [0] * len(self.prompt_ids) + [int(self.verdict != "grader_error")] * len(
            self.completion.tokens
        )

    @property
    def logprobs(self) -> list[float]:
        return [0.0] * len(self.prompt_ids) + self.completion.logprobs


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
