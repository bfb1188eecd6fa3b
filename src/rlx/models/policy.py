"""A model that generates completions and scores them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlx.errors import RlxError, require
from rlx.models.checkpoint import Checkpoint
from rlx.models.families import family_for
from rlx.models.network import Network
from rlx.models.packing import score
from rlx.models.traces import whole_trace
from rlx.sampling.decoding import Decoding
from rlx.sampling.engine import complete
from rlx.seeds import derive_seed
from rlx.trajectory import Completion


class Policy:
    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self.checkpoint = checkpoint
        self.network = network
        self._family = family_for(checkpoint)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        decoding: Decoding,
        *,
        seeds: Sequence[int] | None = None,
        concurrency: int = 256,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> list[Completion]:
        """One completion for each prompt, whose random numbers come from its own seed alone.

        At most `concurrency` sequences are in flight, and fewer if a GPU has no room for their cache.
        Once `interrupted` is true, unfinished completions are returned as far as their last whole block.
        """
        self._check(prompts, decoding)
        require(concurrency >= 1, "concurrency", concurrency, "at least 1")
        if seeds is None:
            seeds = [derive_seed(decoding.seed, index) for index in range(len(prompts))]
        require(len(seeds) == len(prompts), "len(seeds)", len(seeds), "the number of prompts")
        decoding = replace(decoding, stop_ids=self.checkpoint.stop_ids(decoding))
        drafts = [
            self._family.draft(prompt, decoding, seed) for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        complete(self.network, drafts, decoding, self._family.draw, concurrency, interrupted)
        return [draft.completion() for draft in drafts]

    def logprobs(
        self, prompts: Sequence[Sequence[int]], completions: Sequence[Completion], decoding: Decoding
    ) -> list[Tensor]:
        """The log-probability of each token at the step that committed it, with gradient."""
        self._check(prompts, decoding)
        require(
            len(completions) == len(prompts), "len(completions)", len(completions), "the number of prompts"
        )
        self._check_ids([completion.tokens + completion.tail_tokens for completion in completions])
        lengths = [len(completion.tokens) for completion in completions]
        weight = self.network.lm_head.weight
        if not any(lengths):
            return [torch.zeros(0, device=weight.device) for _ in lengths]
        layouts = [
            self._family.layout(whole_trace(*pair), decoding)
            for pair in zip(prompts, completions, strict=True)
        ]
        return list(score(self.network, layouts, decoding.temperature, weight).split(lengths))

    def _check(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> None:
        decoding.check()
        decoding.check_family(self.checkpoint.family)
        if any(len(prompt) == 0 for prompt in prompts):
            raise RlxError("A prompt is empty. Give each at least one token.")
        self._check_ids([*prompts, decoding.stop_ids or []])

    def _check_ids(self, sequences: Sequence[Sequence[int]]) -> None:
        size = len(self.network.lm_head.weight)
        for ids in sequences:
            if len(ids) and not 0 <= min(ids) <= max(ids) < size:
                raise RlxError(
                    f"Token ids run from {min(ids)} to {max(ids)}, but the model's vocabulary has {size}. "
                    "Use the model's own tokenizer and stop ids."
                )
