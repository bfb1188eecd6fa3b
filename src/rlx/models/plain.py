"""The plain path: a causal model that attends for itself, through its own forward pass and `generate`.

Nothing is packed or shared, and padding only ever follows the tokens that matter. So it is exact for sliding
windows, capped scores and recurrent layers alike.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from rlx import meter
from rlx.models import packing
from rlx.models.layout import Layout
from rlx.models.network import Backbone, Entropy, ScalarHead, score_targets, tempered
from rlx.sampling.decoding import Decoding
from rlx.sampling.draw import draw_for
from rlx.sampling.sequence import SequenceState

# The most tokens, of prompts and responses, that one call of `generate` may come to hold.
TOKENS_AT_ONCE = 2**16


class PlainNetwork(Backbone):
    """`model` is a whole causal model. `tokens` is [sequences, length], and `read` counts along its rows."""

    def forward(
        self, tokens: Tensor, read: Tensor, targets: Tensor, temperature: float, entropy: Entropy = False
    ) -> Tensor:
        logits = self.model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)[read]
        return score_targets(tempered(logits, temperature), targets, entropy)


class PlainScalarNetwork(Backbone):
    def __init__(self, model: Any, width: int) -> None:
        super().__init__(model)
        self.value_head = ScalarHead(width)

    def forward(
        self, tokens: Tensor, read: Tensor, targets: Tensor, temperature: float, entropy: Entropy = False
    ) -> Tensor:
        hidden = self.model(input_ids=tokens, use_cache=False).last_hidden_state
        return self.value_head(hidden.flatten(0, 1)[read])


def score_for(
    network: Backbone,
) -> Callable[..., Tensor]:
    return score if isinstance(network, PlainNetwork | PlainScalarNetwork) else packing.score


def score(
    network: Callable[..., Tensor],
    layouts: Sequence[Layout],
    temperature: float,
    like: Tensor,
    entropy: Entropy = False,
) -> Tensor:
    """As `packing.score`, with a row for each layout."""
    rows = [[*layout.prefix, *layout.tokens.tolist()] for layout in layouts]
    width = max(map(len, rows))
    tokens = np.array([row + [0] * (width - len(row)) for row in rows], dtype=np.int64)
    read = np.concatenate([n * width + len(each.prefix) + each.read for n, each in enumerate(layouts)])
    targets = np.concatenate([layout.targets for layout in layouts])
    return network(
        *(torch.from_numpy(each).to(like.device) for each in (tokens, read, targets)), temperature, entropy
    )


@torch.inference_mode()
def complete(
    network: Backbone,
    sequences: Sequence[SequenceState],
    decoding: Decoding,
    concurrency: int,
    interrupted: Callable[[], bool],
) -> None:
    """As the engine's `complete`. Only prompts of one length run together, since not every model can pad."""
    by_length = defaultdict(list)
    for sequence in sequences:
        by_length[len(sequence.tokens)].append(sequence)
    for group in by_length.values():
        together = max(1, min(concurrency, TOKENS_AT_ONCE // max(sequence.limit for sequence in group)))
        for first in range(0, len(group), together):
            if interrupted():
                return
            _generate(network.model, group[first : first + together], decoding, interrupted)
            meter.add("sequences", len(group[first : first + together]))


class PlainDecoder:
    """As the engine's `BatchDecoder`. A step finishes all that were added, and no cache outlives it."""

    def __init__(self, network: Backbone, decoding: Decoding, concurrency: int) -> None:
        self._network, self._decoding, self._concurrency = network, decoding, concurrency
        self._waiting: dict[int, SequenceState] = {}

    def add(self, key: int, sequence: SequenceState) -> None:
        self._waiting[key] = sequence

    def forget(self, key: int) -> None:
        pass

    def step(self) -> dict[int, SequenceState]:
        sequences, self._waiting = self._waiting, {}
        complete(self._network, list(sequences.values()), self._decoding, self._concurrency, lambda: False)
        return sequences


def _generate(
    model: Any, sequences: Sequence[SequenceState], decoding: Decoding, interrupted: Callable[[], bool]
) -> None:
    """transformers keeps the cache, whatever its kind. We draw each token, and leave it no other choice."""
    draw = draw_for(sequences[0])

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, sequence in enumerate(sequences) if not sequence.done]
        numbers = [sequences[row].random.random() for row in rows]
        uniforms = torch.tensor(numbers, dtype=torch.float64, device=logits.device)
        candidates = draw(tempered(logits[rows], decoding.temperature), uniforms, decoding)
        for row, candidate in zip(rows, candidates, strict=True):
            sequences[row].advance([candidate])
        chosen = torch.tensor([[sequence.tokens[-1]] for sequence in sequences], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def ends(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        ended = all(sequence.done for sequence in sequences) or interrupted()
        return torch.full((len(tokens),), ended, device=tokens.device)

    prompts = torch.tensor([sequence.tokens for sequence in sequences], device=model.device)
    longest = max(sequence.limit for sequence in sequences)
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        generation_config=GenerationConfig(max_new_tokens=longest - prompts.shape[1], do_sample=False),
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([ends]),
    )
