"""The inputs of a training pass, in one form for every family.

A token has a position and a stream. Stream 0 is the clean text, and stream v + 1 shows blocks as view v masks
them. A token sees the clean text of earlier blocks, and its own block in its own stream. An autoregressive
model is the case of one-token blocks and no masked streams. Under full attention the prompt and the canvas
are one block, and there is no clean stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.models.views import Positions, View

CLEAN = 0


@dataclass(frozen=True, kw_only=True)
class Layout:
    block_size: int
    # The start of the prompt, which no response changes. A group computes it once.
    prefix: tuple[int, ...]
    # What follows the prefix, ordered by block.
    tokens: np.ndarray
    positions: np.ndarray
    streams: np.ndarray
    # For each scored token: the index in `tokens` whose output predicts it, and its id.
    read: np.ndarray
    targets: np.ndarray
    # Whether there is only one block, whose copies see nothing but themselves.
    full_attention: bool = False

    def blocks(self, positions: np.ndarray) -> np.ndarray:
        """Each position's block, from 0. The prefix ends with a whole one, so only its first can be short."""
        return (positions + -len(self.prefix) % self.block_size) // self.block_size


def filler_layout() -> Layout:
    """The least work that touches every parameter, for a rank that has none but must join a pass."""
    zero = np.zeros(1, dtype=np.int64)
    return Layout(block_size=1, prefix=(), tokens=zero, positions=zero, streams=zero, read=zero, targets=zero)


def indices(values: Positions) -> np.ndarray:
    return np.asarray(values, dtype=np.int64)


def scored_by(views: Sequence[View]) -> tuple[np.ndarray, np.ndarray]:
    """The number of the view, and the position, of every scored token."""
    numbers = np.arange(len(views)).repeat([len(view.scored) for view in views])
    return numbers, np.concatenate([indices(view.scored) for view in views])
