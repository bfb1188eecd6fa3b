"""A frozen model that scores examples, dealt to ranks exactly as the trainer deals them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint
from rlx.models.layout import filler_layout
from rlx.models.loading import load_network
from rlx.models.network import Entropy, choose_device, choose_dtype
from rlx.models.plain import score_for
from rlx.sampling.decoding import Decoding
from rlx.training.batching import micro_batches, padded_batches, split_by_work
from rlx.training.config import TrainerConfig
from rlx.training.examples import Example, KeptViews, Scores, SomeViews, Viewed, by_example, examples_of
from rlx.tree import split_evenly
from rlx.world import World


class Scorer:
    """Every method is collective: all ranks call it, with the same arguments. Each holds the whole model.

    With `scalar_head` it is a value or reward model, and gives a value in place of each log-probability.
    """

    # Whether the weights are left unread, for an engine to fill.
    _defers_weights = False

    def __init__(
        self, weights: Path, cfg: TrainerConfig, world: World, dtype: str, *, scalar_head: bool = False
    ) -> None:
        cfg.check()
        self.cfg = cfg
        self.world = world
        self.dtype = dtype
        self.checkpoint = read_checkpoint(weights)
        self._output = "value" if scalar_head else "log-probability"
        device = choose_device()
        self._like = torch.empty(0, dtype=choose_dtype(dtype, device), device=device)
        self._network = load_network(
            self.checkpoint, self._like.dtype, device, scalar_head, deferred=self._defers_weights
        )
        self._forward: Callable[..., Tensor] = self._network

    def measure(self, responses: Iterable[Viewed], decoding: Decoding) -> list[Example]:
        """The responses' examples, with their sizes in a training pass.

        Each rank draws and lays out only a share, and keeps none: the sizes decide who will run what.
        """
        world, family, responses = self.world, self.checkpoint.family, list(responses)
        kept, mine = [KeptViews(views) for _, _, views in responses], []
        for number in split_evenly(range(len(responses)), world.size)[world.rank]:
            prompt, tokens, views = responses[number]
            # A lone rank runs them all.
            views = kept[number].drawn if world.size == 1 else views
            for example in examples_of([(prompt, tokens, views)], family):
                mine.append((number, tuple(example.views), self._sizes(example, decoding)))
        examples: list[Example] = []
        for number, view_numbers, sizes in chain.from_iterable(world.gather(mine)):
            (prompt, tokens, _), own = responses[number], SomeViews(kept[number], view_numbers)
            self.checkpoint.require_room(len(prompt), len(tokens))
            examples.append(
                Example(
                    index=len(examples), response=number, prompt=prompt, tokens=tokens, views=own, **sizes
                )
            )
        return examples

    def _sizes(self, example: Example, decoding: Decoding) -> dict[str, Any]:
        layout = example.layout(self.checkpoint, decoding)
        return {
            "scored_tokens": example.scored_tokens,
            "masks_prompt": example.masks_prompt,
            "shared_tokens": len(layout.prefix),
            "own_tokens": len(layout.tokens),
            "block_size": layout.block_size,
        }

    @torch.no_grad()
    def score(self, examples: Sequence[Example], decoding: Decoding, entropy: bool = False) -> Scores:
        """The log-probabilities of all the examples, on every rank. `entropy` adds a second column."""
        mine: Scores = {}
        for batch in self._deal(examples):
            mine |= by_example(self._run(batch, decoding, entropy).cpu().numpy(), batch)
        scores = {index: part for share in self.world.gather(mine) for index, part in share.items()}
        require_finite(self._output, all(np.isfinite(part).all() for part in scores.values()))
        return scores

    def _deal(self, examples: Sequence[Example]) -> list[list[Example]]:
        """This rank's micro-batches. ZeRO communicates in every pass, so empty ones make up the number."""
        budget = self.cfg.memory.micro_batch_tokens
        fill = padded_batches if self.checkpoint.is_plain else micro_batches
        plans = [fill(share, budget) for share in split_by_work(examples, self.world.size)]
        mine = plans[self.world.rank]
        return mine + [[] for _ in range(max(map(len, plans)) - len(mine))]

    def _run(self, batch: Sequence[Example], decoding: Decoding, entropy: Entropy) -> Tensor:
        layouts = [example.layout(self.checkpoint, decoding) for example in batch] or [filler_layout()]
        return score_for(self._network)(self._forward, layouts, decoding.temperature, self._like, entropy)


def require_finite(what: str, finite: bool) -> None:
    if not finite:
        raise RlxError(
            f"Training met a non-finite {what}. The weights are damaged or training diverged: "
            "check the checkpoint and the rewards' scale, or lower trainer.lr."
        )
