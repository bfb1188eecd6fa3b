"""A full-attention sequence while it is being decoded: a canvas of masks, filled a block at a time."""

import math
from collections.abc import Collection, Sequence

from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import Draft
from rlx.sampling.strategies import Candidate, even_quota

# Dream's schedule runs from time 1 down to this.
_LAST_TIME = 0.001


def canvas_length(response_tokens: int, block_size: int) -> int:
    """Blocks count from the first response token."""
    return response_tokens + -response_tokens % block_size


class CanvasDraft(Draft):
    """LLaDA's rules. `tokens` ends with the open block, and masks fill the canvas from there to `limit`."""

    full_attention = True

    def __init__(
        self, prompt: Sequence[int], decoding: Decoding, seed: int, mask_id: int, pad_ids: Collection[int]
    ) -> None:
        super().__init__(prompt, decoding, seed, decoding.block_size, cached=0)
        self.limit = len(prompt) + canvas_length(decoding.max_new_tokens, decoding.block_size)
        self._mask_id = mask_id
        self._pad_ids = pad_ids
        self._open_block()

    def window(self) -> list[int]:
        masks = self.limit - len(self.tokens)
        if self.cached and self._decoding.horizon is not None:
            masks = min(masks, self._decoding.horizon)
        return self.tokens[self.cached :] + [self._mask_id] * masks

    def advance(self, candidates: Sequence[Candidate]) -> None:
        self._commit(candidates, self._choose([self._score(candidate) for candidate in candidates]))
        start = len(self.tokens) - self.block_size
        self.wanted = [place for place in range(start, len(self.tokens)) if place not in self._history]
        if self.wanted:
            # The block's first step ran the whole canvas, and left the keys and values before the block.
            self.cached = start if self._decoding.use_cache else 0
            while self._is_static and not self._quota():
                # A step that commits nothing changes nothing, so it needs no pass.
                self._step += 1
        else:
            self.done = self._ends_here()
            if not self.done:
                self._open_block()

    @property
    def _is_static(self) -> bool:
        return self._decoding.strategy == "low_confidence_static"

    def _open_block(self) -> None:
        self.wanted = list(range(len(self.tokens), len(self.tokens) + self.block_size))
        self.tokens += [self._mask_id] * self.block_size
        self.cached = 0
        self._steps_before_block = self._step

    def _quota(self) -> int:
        """How many tokens the next static step commits."""
        return even_quota(self._step - self._steps_before_block, self._decoding)

    def _score(self, candidate: Candidate) -> float:
        score = self.random.random() if self._decoding.target == "random" else candidate.confidence
        if candidate.token not in self._pad_ids:
            return score
        # Dividing a negative score would favour the pad.
        penalty = self._decoding.pad_target_penalty
        return score / penalty if score > 0 else score * penalty

    def _choose(self, scores: list[float]) -> list[int]:
        if not self._is_static:
            count = max(1, sum(score >= self._decoding.threshold for score in scores))
        else:
            count = self._quota()
            if temperature := self._decoding.alg_temp:
                # The best after Gumbel noise are a sample from the softmax, without replacement.
                scores = [score / temperature - math.log(self.random.expovariate(1)) for score in scores]
        return sorted(range(len(scores)), key=lambda index: -scores[index])[:count]


class DreamDraft(CanvasDraft):
    shift = 1

    def _open_block(self) -> None:
        super()._open_block()
        # The output that predicts a block's first token lies before the block, where later steps do not run.
        del self.wanted[1:]

    def _quota(self) -> int:
        step, steps = self._step - self._steps_before_block, self._decoding.steps_per_block
        if step == 0 or step >= steps - 1:
            return len(self.wanted)
        now, then = (1 - (1 - _LAST_TIME) * index / steps for index in (step, step + 1))
        return int(len(self.wanted) * (1 - then / now))
