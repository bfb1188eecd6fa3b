"""A frozen model that scores examples, dealt to ranks exactly as the trainer deals them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint
from rlx.models.families import family_for
from rlx.models.layout import filler_layout
from rlx.models.loading import load_network
from rlx.models.network import choose_device, choose_dtype
from rlx.models.plain import score_for
from rlx.models.traces import Replay
from rlx.sampling.decoding import Decoding
from rlx.training.batching import Example, micro_batches, split_by_work
from rlx.training.config import TrainerConfig
from rlx.trajectory import Completion
from rlx.world import World


class Scorer:
    """Every method is collective: all ranks call it, with the same arguments. Each holds the whole model.

    With `scalar_head` it is a value or reward model, and gives a value in place of each log-probability.
    """

    def __init__(
        self, weights: Path, cfg: TrainerConfig, world: World, dtype: str, *, scalar_head: bool = False
    ) -> None:
        cfg.check()
        self.cfg = cfg
        self.world = world
        self.dtype = dtype
        self.checkpoint = read_checkpoint(weights)
        self._family = family_for(self.checkpoint)
        self._output = "value" if scalar_head else "log-probability"
        device = choose_device()
        self._like = torch.empty(0, dtype=choose_dtype(dtype, device), device=device)
        self._network = load_network(self.checkpoint, self._like.dtype, device, scalar_head)
        self._forward: Callable[..., Tensor] = self._network

    def measure(
        self, pairs: Sequence[tuple[list[int], Completion]], decoding: Decoding, replay: Replay
    ) -> list[Example]:
        """Examples for (prompt, completion) pairs, in their order. Each rank lays out only its share."""
        for prompt, completion in pairs:
            self.checkpoint.require_room(len(prompt), len(completion.tokens))
        traces = [
            (response, trace)
            for response, pair in enumerate(pairs)
            for trace in self._family.traces(*pair, decoding, replay.of_response(response))
        ]
        layouts = (self._family.layout(trace, decoding) for _, trace in self.world.share(traces))
        sizes = self.world.gather(
            [(len(layout.prefix), len(layout.tokens), layout.rows) for layout in layouts]
        )
        examples = []
        for index, (response, trace) in enumerate(traces):
            shared, own, rows = sizes[index % self.world.size][index // self.world.size]
            examples.append(
                Example(
                    index=index,
                    response=response,
                    trace=trace,
                    shared_tokens=shared,
                    own_tokens=own,
                    rows=rows,
                )
            )
        return examples

    @torch.no_grad()
    def logprobs(self, examples: Sequence[Example], decoding: Decoding) -> dict[int, Tensor]:
        """This rank's share of the examples' log-probabilities, by index. `step` deals the same shares."""
        found: dict[int, Tensor] = {}
        for batch in self._deal(examples):
            logprobs = self._score(batch, decoding).cpu()
            if batch:
                parts = logprobs.split([len(example.trace.scored) for example in batch])
                found |= {example.index: part for example, part in zip(batch, parts, strict=True)}
        finite = all(part.isfinite().all() for part in found.values())
        require_finite(self._output, not self.world.any(not finite))
        return found

    def _deal(self, examples: Sequence[Example]) -> list[list[Example]]:
        """This rank's micro-batches. ZeRO communicates in every pass, so empty ones make up the number."""
        budget = self.cfg.memory.micro_batch_tokens
        fill = _padded_batches if self.checkpoint.is_plain else micro_batches
        plans = [fill(share, budget) for share in split_by_work(examples, self.world.size)]
        mine = plans[self.world.rank]
        return mine + [[] for _ in range(max(map(len, plans)) - len(mine))]

    def _score(self, batch: Sequence[Example], decoding: Decoding) -> Tensor:
        layouts = [self._family.layout(each.trace, decoding) for each in batch]
        score = score_for(self._network)
        return score(self._forward, layouts or [filler_layout()], decoding.temperature, self._like)


def _padded_batches(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """On the plain path no prompt is shared, and every row costs as much as the longest."""
    batches: list[list[Example]] = []
    longest = 0
    for example in examples:
        length = example.shared_tokens + example.own_tokens
        if not batches or max(longest, length) * (len(batches[-1]) + 1) > budget:
            batches.append([])
            longest = 0
        longest = max(longest, length)
        batches[-1].append(example)
    return batches


def require_finite(what: str, finite: bool) -> None:
    if not finite:
        raise RlxError(
            f"Training met a non-finite {what}. The weights are damaged or training diverged: "
            "check the checkpoint and the rewards' scale, or lower trainer.lr."
        )
