"""Block diffusion: blocks count from the prompt's first token, and each is unmasked in turn."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from rlx.models.family import Family
from rlx.models.layout import CLEAN, Layout, indices, scored_by
from rlx.models.views import View
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import Candidate, DiffusionSequence, SpecialIds


class BlockSequence(DiffusionSequence):
    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, special: SpecialIds) -> None:
        cached = len(prompt) - len(prompt) % decoding.block_size
        super().__init__(prompt, decoding, seed, special, cached)
        self._open_block()

    def advance(self, candidates: Sequence[Candidate]) -> None:
        # A finished block is stored by the next block's first pass, which has now run.
        self.cached = len(self.tokens) - self.block_size
        super().advance(candidates)

    def _next_block_size(self) -> int:
        return self.block_size - len(self.tokens) % self.block_size


class BlockDiffusion(Family):
    name, example = "block_diffusion", "sdar"
    sequence_type = BlockSequence
    is_diffusion = True

    def prompt_in_first_block(self, prompt_length: int, block_size: int) -> int:
        return prompt_length % block_size

    def rounds(self, steps: np.ndarray, prompt_length: int, decoding: Decoding) -> np.ndarray:
        """A block sees no other's masks, so one view replays a step of every block."""
        size = decoding.block_size
        carried = self.prompt_in_first_block(prompt_length, size)
        padded = np.full((-(-(carried + len(steps)) // size), size), np.inf)
        padded.flat[carried : carried + len(steps)] = steps
        return _rank_in_row(padded).ravel()[carried : carried + len(steps)]

    def layouts(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        views: Sequence[View],
        decoding: Decoding,
        special: SpecialIds,
    ) -> list[Layout]:
        """Views share the clean text, unless they hide different parts of the prompt."""
        layouts = []
        for hidden, alike in groupby(views, key=lambda view: list(view.hidden_prompt)):
            shown = list(prompt)
            for position in hidden:
                shown[position] = special.mask
            layouts.append(self._layout(shown, tokens, list(alike), decoding.block_size, special.mask))
        return layouts

    def _layout(
        self, prompt: Sequence[int], tokens: Sequence[int], views: Sequence[View], size: int, mask: int
    ) -> Layout:
        carried = self.prompt_in_first_block(len(prompt), size)
        start = len(prompt) - carried
        text = indices([*prompt[start:], *tokens, *[mask] * (-(carried + len(tokens)) % size)])
        streams = np.tile(text, (1 + len(views), 1))
        for stream, view in zip(streams[1:], views, strict=True):
            stream[carried + indices(view.hidden)] = mask
        view_of_target, scored = scored_by(views)
        block_of_target, column_of_target = np.divmod(carried + scored, size)

        # One copy of a block for each view that scores a token in it, and a clean one for later blocks.
        needed = np.zeros((len(text) // size, len(streams)), dtype=bool)
        needed[: block_of_target.max(initial=0), CLEAN] = True
        needed[block_of_target, 1 + view_of_target] = True
        block_of_copy, stream_of_copy = needed.nonzero()
        copy_number = needed.cumsum().reshape(needed.shape) - 1
        offsets = block_of_copy[:, None] * size + np.arange(size)
        return Layout(
            block_size=size,
            prefix=tuple(prompt[:start]),
            tokens=streams[stream_of_copy[:, None], offsets].ravel(),
            positions=start + offsets.ravel(),
            streams=stream_of_copy.repeat(size),
            read=copy_number[block_of_target, 1 + view_of_target] * size + column_of_target,
            targets=text[carried + scored],
        )


def _rank_in_row(values: np.ndarray) -> np.ndarray:
    """For each entry, the number of distinct smaller values in its row."""
    order = values.argsort(axis=1)
    ascending = np.take_along_axis(values, order, axis=1)
    ranks = np.zeros_like(order)
    np.put_along_axis(ranks, order[:, 1:], (ascending[:, 1:] != ascending[:, :-1]).cumsum(axis=1), axis=1)
    return ranks
