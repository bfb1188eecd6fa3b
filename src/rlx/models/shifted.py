"""Block diffusion that reads token i from output i - 1, as the autoregressive model it came from did.

A block's first token is then predicted by the clean block before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.models.layout import CLEAN, Layout
from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import BlockDraft
from rlx.sampling.strategies import Candidate


class ShiftedBlockDraft(BlockDraft):
    shift = 1

    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, mask_id: int) -> None:
        super().__init__(prompt, decoding, seed, mask_id)
        self._reach_back()
        self.prefix = self.prefix[: self.cached]

    def advance(self, candidates: Sequence[Candidate]) -> None:
        super().advance(candidates)
        self._reach_back()

    def _reach_back(self) -> None:
        if self.cached in self.wanted:
            self.cached -= self.block_size


@dataclass(frozen=True, kw_only=True)
class ShiftedLayout(Layout):
    # Rows cannot be counted from `read`, some of which now points into the clean stream.
    unshifted_rows: int

    @property
    def rows(self) -> int:
        return self.unshifted_rows


def shift_reads(layout: Layout) -> Layout:
    # The prefix gives up its last block, whose last output may be needed.
    kept = max(0, len(layout.prefix) - layout.block_size)
    moved = np.arange(kept, len(layout.prefix))
    positions = np.concatenate([moved, layout.positions])
    streams = np.concatenate([np.full_like(moved, CLEAN), layout.streams])
    read = layout.read + len(moved)
    clean = np.flatnonzero(streams == CLEAN)
    opens_block = positions[read] % layout.block_size == 0
    shifted = read - 1
    shifted[opens_block] = clean[np.searchsorted(positions[clean], positions[read[opens_block]] - 1)]
    return ShiftedLayout(
        block_size=layout.block_size,
        prefix=layout.prefix[:kept],
        tokens=np.concatenate([np.array(layout.prefix[kept:], dtype=np.int64), layout.tokens]),
        positions=positions,
        streams=streams,
        read=shifted,
        targets=layout.targets,
        unshifted_rows=layout.rows,
    )
