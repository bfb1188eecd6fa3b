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

from rlx.models import packing
from rlx.models.layout import Layout
from rlx.models.network import Backbone, ScalarHead, tempered
from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import Draft
from rlx.sampling.engine import Draw

# The most tokens, of prompts and responses, that one call of `generate` may come to hold.
TOKENS_AT_ONCE = 2**16


class PlainNetwork(Backbone):
    """`model` is a whole causal model. `tokens` is [sequences, length], and `read` counts along its rows."""

    def forward(self, tokens: Tensor, read: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits = self.model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)[read]
        return tempered(logits, temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]


class PlainScalarNetwork(Backbone):
    def __init__(self, model: Any, width: int) -> None:
        super().__init__(model)
        self.value_head = ScalarHead(width)

    def forward(self, tokens: Tensor, read: Tensor, targets: Tensor, temperature: float) -> Tensor:
        hidden = self.model(input_ids=tokens, use_cache=False).last_hidden_state
        return self.value_head(hidden.flatten(0, 1)[read])


def score_for(
    network: Backbone,
) -> Callable[[Callable[..., Tensor], Sequence[Layout], float, Tensor], Tensor]:
    return score if isinstance(network, PlainNetwork | PlainScalarNetwork) else packing.score


def score(
    network: Callable[..., Tensor], layouts: Sequence[Layout], temperature: float, like: Tensor
) -> Tensor:
    """As `packing.score`, with a row for each layout."""
    rows = [[*layout.prefix, *layout.tokens.tolist()] for layout in layouts]
    width = max(map(len, rows))
    tokens = np.array([row + [0] * (width - len(row)) for row in rows], dtype=np.int64)
    read = np.concatenate([n * width + len(each.prefix) + each.read for n, each in enumerate(layouts)])
    targets = np.concatenate([layout.targets for layout in layouts])
    return network(*(torch.from_numpy(each).to(like.device) for each in (tokens, read, targets)), temperature)


@torch.inference_mode()
def complete(
    network: Backbone,
    drafts: Sequence[Draft],
    decoding: Decoding,
    draw: Draw,
    concurrency: int,
    interrupted: Callable[[], bool],
) -> None:
    """As the engine's `complete`. Only prompts of one length run together, since not every model can pad."""
    by_length = defaultdict(list)
    for draft in drafts:
        by_length[len(draft.tokens)].append(draft)
    for group in by_length.values():
        together = max(1, min(concurrency, TOKENS_AT_ONCE // max(draft.limit for draft in group)))
        for first in range(0, len(group), together):
            if interrupted():
                return
            _generate(network.model, group[first : first + together], decoding, draw, interrupted)


def _generate(
    model: Any, drafts: Sequence[Draft], decoding: Decoding, draw: Draw, interrupted: Callable[[], bool]
) -> None:
    """transformers keeps the cache, whatever its kind. We draw each token, and leave it no other choice."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, draft in enumerate(drafts) if not draft.done]
        numbers = [drafts[row].random.random() for row in rows]
        uniforms = torch.tensor(numbers, dtype=torch.float64, device=logits.device)
        candidates = draw(tempered(logits[rows], decoding.temperature), uniforms, decoding)
        for row, candidate in zip(rows, candidates, strict=True):
            drafts[row].advance([candidate])
        chosen = torch.tensor([[draft.tokens[-1]] for draft in drafts], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def ends(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        ended = all(draft.done for draft in drafts) or interrupted()
        return torch.full((len(tokens),), ended, device=tokens.device)

    prompts = torch.tensor([draft.tokens for draft in drafts], device=model.device)
    longest = max(draft.limit for draft in drafts)
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        generation_config=GenerationConfig(max_new_tokens=longest - prompts.shape[1], do_sample=False),
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([ends]),
    )
