"""Autoregressive models: one token a step, from left to right."""

from collections.abc import Sequence

import numpy as np

from rlx.models.architecture import Architecture
from rlx.models.family import Family
from rlx.models.layout import CLEAN, Layout, indices, scored_by
from rlx.models.views import View
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import Candidate, SequenceState, SpecialIds


class AutoregressiveSequence(SequenceState):
    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, special: SpecialIds) -> None:
        super().__init__(prompt, decoding, seed, special, block_size=1, cached=len(prompt) - 1)
        self.wanted = [self.cached]

    def advance(self, candidates: Sequence[Candidate]) -> None:
        (candidate,) = candidates
        self._step += 1
        self.cached = len(self.tokens)
        self.wanted = [self.cached]
        self._history[self.cached] = (candidate.logprob, self._step)
        self.tokens.append(candidate.token)
        self.done = self._ends_here()


class Autoregressive(Family):
    name, example = "autoregressive", "causal"
    sequence_type = AutoregressiveSequence
    runs_on_vllm = True

    def layouts(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        views: Sequence[View],
        decoding: Decoding,
        special: SpecialIds,
    ) -> list[Layout]:
        """Nothing can be hidden: every token sees all that come before it."""
        _, scored = scored_by(views)
        order = np.arange(scored.max(initial=-1) + 1)
        layout = Layout(
            block_size=1,
            prefix=tuple(prompt[:-1]),
            tokens=indices([prompt[-1], *tokens])[order],
            positions=len(prompt) - 1 + order,
            streams=np.full_like(order, CLEAN),
            read=scored,
            targets=indices(tokens)[scored],
        )
        return [layout]


ARCHITECTURES = [
    Architecture("llama", "LlamaForCausalLM", Autoregressive(), backbone="llama"),
    Architecture("qwen2", "Qwen2ForCausalLM", Autoregressive(), backbone="qwen2"),
    Architecture("qwen3", "Qwen3ForCausalLM", Autoregressive(), backbone="qwen3"),
]
