"""A model that generates completions and scores them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlx import plugins
from rlx.errors import require
from rlx.models import plain
from rlx.models.chat import Messages, Usage, unfinished_text
from rlx.models.checkpoint import Checkpoint
from rlx.models.request import budgets_for, check_ids, check_prompts, require_ids, seeds_for
from rlx.models.tokenizer import Tokenizer, decode, load_tokenizer, stop_texts
from rlx.models.views import trace_views
from rlx.models.writers import writer_for
from rlx.sampling.decoding import Decoding
from rlx.sampling.engine import BatchDecoder, complete
from rlx.sampling.sequence import SequenceState
from rlx.trajectory import Completion
from rlx.world import World


class Policy:
    def __init__(self, checkpoint: Checkpoint, network: Any) -> None:
        self.checkpoint = checkpoint
        self.network = network
        # `rlx.load_policy` puts in one that knows of runs and presets.
        self.find_usage: Callable[[Checkpoint], Usage] = lambda checkpoint: Usage()

    @cached_property
    def usage(self) -> Usage:
        return self.find_usage(self.checkpoint)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint.folder)

    def chat(
        self,
        text_or_messages: str | Messages,
        decoding: Decoding | None = None,
        *,
        watch: Callable[[str], None] | None = None,
    ) -> str:
        """The reply, under the prompt format and by default the decoding that the model was evaluated with.

        `watch` is given the reply so far before each step, with a mark for each token that is still masked.
        """
        decoding, tokenizer = decoding or self.usage.decoding, self.tokenizer
        prompt = self.usage.encode(tokenizer, text_or_messages)

        def show() -> bool:
            if watch:
                watch(unfinished_text(tokenizer, sequence.tokens[len(prompt) :], self.checkpoint.mask_id))
            return False

        with plugins.pinned(self.usage.sources):
            (sequence,) = _start(self.checkpoint, [prompt], decoding, None, None, tokenizer)
            self._complete([sequence], decoding, 1, show)
        return decode(tokenizer, sequence.completion())

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        decoding: Decoding | None = None,
        *,
        seeds: Sequence[int] | None = None,
        concurrency: int = 256,
        budgets: Sequence[int] | None = None,
        interrupted: Callable[[], bool] = lambda: False,
        tokenizer: Tokenizer = None,
    ) -> list[Completion]:
        """One completion for each prompt, whose random numbers come from its own seed alone.

        At most `concurrency` sequences are in flight, and fewer if a GPU has no room for their cache.
        `budgets` gives each prompt its own `max_new_tokens`.
        Once `interrupted` is true, unfinished completions are returned as far as their last whole block.
        `tokenizer` finds the texts of `decoding.stop`, and is by default the model's own.
        """
        require_ids(prompts)
        # The run's own decoding comes with the run's own copy of its strategy.
        pinned = nullcontext() if decoding else plugins.pinned(self.usage.sources)
        decoding = decoding or self.usage.decoding
        require(concurrency >= 1, "concurrency", concurrency, "at least 1")
        with pinned:
            sequences = _start(self.checkpoint, prompts, decoding, seeds, budgets, tokenizer)
            self._complete(sequences, decoding, concurrency, interrupted)
        return [sequence.completion() for sequence in sequences]

    def _complete(
        self,
        sequences: list[SequenceState],
        decoding: Decoding,
        concurrency: int,
        interrupted: Callable[[], bool],
    ) -> None:
        run = plain.complete if self.checkpoint.is_plain else complete
        run(self.network, sequences, decoding, concurrency, interrupted)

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
        layouts, order = [], list[int]()
        for prompt, completion in zip(prompts, completions, strict=True):
            views = trace_views(self.checkpoint.family, len(prompt), completion, decoding)
            tokens, first = completion.tokens + completion.tail_tokens, len(order)
            layouts += self.checkpoint.layouts(prompt, tokens, views, decoding)
            order += [first + position for view in views for position in view.scored]
        scores = plain.score_for(self.network)(self.network, layouts, decoding.temperature, weight)
        return list(scores[torch.tensor(order).argsort()].split(lengths))

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """What an optimiser may change."""
        return (parameter for parameter in self.network.parameters() if parameter.requires_grad)

    def save(self, folder: str | Path) -> None:
        """Write the weights in the layout that they came in, whose folder must still exist."""
        writer = writer_for(self.checkpoint, self.network, next(self.network.parameters()).dtype)
        Path(folder).mkdir(parents=True, exist_ok=True)
        writer.write(Path(folder), self.network.get_parameter, World())


class PolicyStream:
    """A `TurnStream` of a model in this process."""

    def __init__(
        self, policy: Policy, decoding: Decoding, tokenizer: Tokenizer, concurrency: int, longest: int
    ) -> None:
        self._checkpoint, self._decoding, self._tokenizer = policy.checkpoint, decoding, tokenizer
        self._decoder = (
            plain.PlainDecoder(policy.network, decoding, concurrency)
            if policy.checkpoint.is_plain
            else BatchDecoder(policy.network, decoding, concurrency, longest, saves_keys=True)
        )

    def add(self, key: int, prompt: Sequence[int], seed: int, budget: int) -> None:
        (sequence,) = _start(self._checkpoint, [prompt], self._decoding, [seed], [budget], self._tokenizer)
        self._decoder.add(key, sequence)

    def step(self) -> dict[int, Completion]:
        return {key: sequence.completion() for key, sequence in self._decoder.step().items()}

    def forget(self, key: int) -> None:
        self._decoder.forget(key)


def _start(
    checkpoint: Checkpoint,
    prompts: Sequence[Sequence[int]],
    decoding: Decoding,
    seeds: Sequence[int] | None,
    budgets: Sequence[int] | None,
    tokenizer: Tokenizer,
) -> list[SequenceState]:
    check_prompts(prompts, decoding, checkpoint.family, checkpoint.vocabulary)
    seeds, budgets = seeds_for(len(prompts), decoding, seeds), budgets_for(len(prompts), decoding, budgets)
    decoding = replace(decoding, stop_ids=checkpoint.stop_ids(decoding))
    sequences, texts = [], stop_texts(decoding, tokenizer, checkpoint.folder)
    for prompt, seed, budget in zip(prompts, seeds, budgets, strict=True):
        checkpoint.require_room(len(prompt), budget)
        sequences.append(checkpoint.start(prompt, replace(decoding, max_new_tokens=budget), seed))
        sequences[-1].stop_texts = texts
    return sequences
