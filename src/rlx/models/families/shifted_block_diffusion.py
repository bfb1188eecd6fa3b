"""Block diffusion that reads token i from output i - 1, as the autoregressive model it came from did.

A block's first token is then predicted by the clean block before it.
"""

from collections.abc import Sequence

import numpy as np

from rlx.models.families.block_diffusion import BlockDiffusion, BlockSequence
from rlx.models.layout import CLEAN, Layout, indices
from rlx.models.views import View
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import Candidate, SpecialIds


class ShiftedBlockSequence(BlockSequence):
    shift = 1

    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, special: SpecialIds) -> None:
        super().__init__(prompt, decoding, seed, special)
        self._reach_back()
        self.prefix = self.prefix[: self.cached]

    def advance(self, candidates: Sequence[Candidate]) -> None:
        super().advance(candidates)
        self._reach_back()

    def _reach_back(self) -> None:
        if self.cached in self.wanted:
            self.cached -= self.block_size


class ShiftedBlockDiffusion(BlockDiffusion):
    sequence_type = ShiftedBlockSequence

    def _layout(
        self, prompt: Sequence[int], tokens: Sequence[int], views: Sequence[View], size: int, mask: int
    ) -> Layout:
        layout = super()._layout(prompt, tokens, views, size, mask)
        # The prefix gives up its last block, whose last output may be needed.
        kept = max(0, len(layout.prefix) - size)
        moved = np.arange(kept, len(layout.prefix))
        positions = np.concatenate([moved, layout.positions])
        streams = np.concatenate([np.full_like(moved, CLEAN), layout.streams])
        read = layout.read + len(moved)
        clean = np.flatnonzero(streams == CLEAN)
        opens_block = positions[read] % size == 0
        shifted = read - 1
        shifted[opens_block] = clean[np.searchsorted(positions[clean], positions[read[opens_block]] - 1)]
        return Layout(
            block_size=size,
            prefix=layout.prefix[:kept],
            tokens=np.concatenate([indices(layout.prefix[kept:]), layout.tokens]),
            positions=positions,
            streams=streams,
            read=shifted,
            targets=layout.targets,
        )
