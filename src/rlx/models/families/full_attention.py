"""Full-attention diffusion: a canvas of masks, filled a block at a time, by LLaDA's rules."""

from collections.abc import Sequence

import numpy as np

from rlx.models.family import Family
from rlx.models.layout import Layout, indices, scored_by
from rlx.models.views import View
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import Candidate, DiffusionSequence, SpecialIds
from rlx.sampling.strategies import Block, low_confidence_static, most_confident


def canvas_length(response_tokens: int, block_size: int) -> int:
    """Blocks count from the first response token."""
    return response_tokens + -response_tokens % block_size


def at_threshold(block: Block) -> list[int]:
    """LLaDA's and Dream's dynamic rule, which has no quota."""
    confident = sum(confidence >= block.decoding.threshold for confidence in block.confidence)
    return most_confident(block.confidence, max(1, confident))


_STRATEGIES = {"low_confidence_static": low_confidence_static, "low_confidence_dynamic": at_threshold}


class CanvasSequence(DiffusionSequence):
    """`tokens` ends with the open block, and masks fill the canvas from there to `limit`."""

    full_attention = True
    untempered_confidence = True
    strategies = _STRATEGIES

    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, special: SpecialIds) -> None:
        super().__init__(prompt, decoding, seed, special, cached=0)
        self.limit = len(prompt) + canvas_length(decoding.max_new_tokens, decoding.block_size)
        self._open_block()

    def window(self) -> list[int]:
        masks = self.limit - len(self.tokens)
        if self.cached and self._decoding.horizon is not None:
            masks = min(masks, self._decoding.horizon)
        return self.tokens[self.cached :] + [self.special.mask] * masks

    def advance(self, candidates: Sequence[Candidate]) -> None:
        # The block's first step ran the whole canvas, and left the keys and values before the block.
        self.cached = len(self.tokens) - self.block_size if self._decoding.use_cache else 0
        if self._decoding.target == "random" or self._decoding.pad_target_penalty != 1:
            candidates = [each._replace(confidence=self._score(each)) for each in candidates]
        super().advance(candidates)

    def _open_block(self) -> None:
        super()._open_block()
        self.cached = 0

    def _score(self, candidate: Candidate) -> float:
        score = self.random.random() if self._decoding.target == "random" else candidate.confidence
        if candidate.token not in self.special.pads:
            return score
        # Dividing a negative score would favour the pad.
        penalty = self._decoding.pad_target_penalty
        return score / penalty if score > 0 else score * penalty


class FullAttention(Family):
    name, example = "full_attention", "llada"
    sequence_type = CanvasSequence
    is_diffusion = True
    has_canvas = True

    def samples_exactly(self, decoding: Decoding) -> bool:
        return not decoding.use_cache

    def layouts(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        views: Sequence[View],
        decoding: Decoding,
        special: SpecialIds,
    ) -> list[Layout]:
        """A copy of the prompt and the canvas for each view."""
        # A warm start's solution may be longer than anything that the sampler would write.
        length = canvas_length(max(decoding.max_new_tokens, len(tokens)), decoding.block_size)
        text = indices([*prompt, *tokens, *[special.mask] * (length - len(tokens))])
        copies = text[None].repeat(len(views), axis=0)
        for copy, view in zip(copies, views, strict=True):
            copy[indices(view.hidden_prompt)] = special.mask
            copy[len(prompt) + indices(view.hidden)] = special.mask
        copy_number, scored = scored_by(views)
        layout = Layout(
            block_size=len(text),
            prefix=(),
            tokens=copies.ravel(),
            positions=np.arange(copies.size) % len(text),
            streams=1 + np.arange(len(views)).repeat(len(text)),
            read=copy_number * len(text) + len(prompt) + scored - self.sequence_type.shift,
            targets=text[len(prompt) + scored],
            full_attention=True,
        )
        return [layout]
