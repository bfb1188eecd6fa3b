"""A model that generates completions and scores them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlx.errors import require
from rlx.models import plain
from rlx.models.checkpoint import Checkpoint
from rlx.models.families import family_for
from rlx.models.request import budgets_for, check_ids, check_prompts, seeds_for
from rlx.models.traces import whole_trace
from rlx.models.writers import writer_for
from rlx.sampling.decoding import Decoding
from rlx.sampling.engine import complete
from rlx.trajectory import Completion
from rlx.world import World


class Policy:
    def __init__(self, checkpoint: Checkpoint, network: Any) -> None:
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
        budgets: Sequence[int] | None = None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> list[Completion]:
        """One completion for each prompt, whose random numbers come from its own seed alone.

        At most `concurrency` sequences are in flight, and fewer if a GPU has no room for their cache.
        `budgets` gives each prompt its own `max_new_tokens`.
        Once `interrupted` is true, unfinished completions are returned as far as their last whole block.
        """
        check_prompts(prompts, decoding, self.checkpoint.family, self.checkpoint.vocabulary)
        require(concurrency >= 1, "concurrency", concurrency, "at least 1")
        seeds = seeds_for(len(prompts), decoding, seeds)
        budgets = budgets_for(len(prompts), decoding, budgets)
        for prompt, budget in zip(prompts, budgets, strict=True):
            self.checkpoint.require_room(len(prompt), budget)
        decoding = replace(decoding, stop_ids=self.checkpoint.stop_ids(decoding))
        drafts = [
            self._family.draft(prompt, replace(decoding, max_new_tokens=budget), seed)
            for prompt, seed, budget in zip(prompts, seeds, budgets, strict=True)
        ]
        run = plain.complete if self.checkpoint.is_plain else complete
        run(self.network, drafts, decoding, self._family.draw, concurrency, interrupted)
        return [draft.completion() for draft in drafts]

    def logprobs(
        self, prompts: Sequence[Sequence[int]], completions: Sequence[Completion], decoding: Decoding
    ) -> list[Tensor]:
        """The log-probability of each token at the step that committed it, with gradient."""
        check_prompts(prompts, decoding, self.checkpoint.family, self.checkpoint.vocabulary)
        require(
            len(completions) == len(prompts), "len(completions)", len(completions), "the number of prompts"
        )
        weight = next(self.network.parameters())
        check_ids(
            [completion.tokens + completion.tail_tokens for completion in completions],
            self.checkpoint.vocabulary,
        )
        lengths = [len(completion.tokens) for completion in completions]
        for prompt, length in zip(prompts, lengths, strict=True):
            self.checkpoint.require_room(len(prompt), length)
        if not any(lengths):
            return [torch.zeros(0, device=weight.device) for _ in lengths]
        layouts = [
            self._family.layout(whole_trace(*pair), decoding)
            for pair in zip(prompts, completions, strict=True)
        ]
        score = plain.score_for(self.network)
        return list(score(self.network, layouts, decoding.temperature, weight).split(lengths))

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """What an optimiser may change."""
        return (parameter for parameter in self.network.parameters() if parameter.requires_grad)

    def save(self, folder: str | Path) -> None:
        """Write the weights in the layout that they came in, whose folder must still exist."""
        writer = writer_for(self.checkpoint, self.network, next(self.network.parameters()).dtype)
        Path(folder).mkdir(parents=True, exist_ok=True)
        writer.write(Path(folder), self.network.get_parameter, World())
