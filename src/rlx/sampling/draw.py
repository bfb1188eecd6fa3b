"""From logits to candidate tokens."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import Candidate, SequenceState

# Tokens whose probabilities are summed at once, so that no running total is as long as the vocabulary.
_STRETCH = 256
# The largest share that rounding cannot carry past the last entry with any mass.
_ALMOST_ALL = 1 - 2**-40

# From tempered logits, and a random number for each row, to candidates.
Draw = Callable[[Tensor, Tensor, Decoding], list[Candidate]]


def draw_for(sequence: SequenceState) -> Draw:
    return partial(
        draw,
        mask_id=sequence.special.mask_id,
        top_p_first=sequence.top_p_first,
        untempered_confidence=sequence.untempered_confidence,
    )


def draw(
    logits: Tensor,
    uniforms: Tensor,
    decoding: Decoding,
    mask_id: int | None,
    *,
    top_p_first: bool = False,
    untempered_confidence: bool = False,
) -> list[Candidate]:
    """One candidate for each row of tempered `logits`, decided by that row's number in [0, 1).

    Banning the mask token is a filter, like top-k: it changes what is drawn, not the log-probabilities.
    Confidence describes the filtered distribution, or with `untempered_confidence` the model's own.
    """
    allowed = logits.log_softmax(-1)
    probabilities = allowed.exp() if decoding.temperature == 0 else None
    if mask_id is not None:
        allowed[:, mask_id] = -torch.inf
    if probabilities is not None:
        tokens = places = allowed.argmax(-1, keepdim=True)
    else:
        kept, ids = _filter(allowed, decoding.top_k, decoding.top_p, top_p_first)
        probabilities = kept.softmax(-1)
        places = _invert(probabilities, uniforms)
        tokens = places if ids is None else ids.gather(1, places)
        if untempered_confidence:
            probabilities, places = (logits * decoding.temperature).softmax(-1), tokens
    confidence = _confidence(probabilities, places, decoding.target)
    entropy = torch.zeros_like(confidence)
    if decoding.strategy == "entropy_bounded" or decoding.has_own_strategy:
        entropy = torch.special.entr(probabilities).sum(-1, keepdim=True)
    columns = [tokens.double(), allowed.gather(1, tokens), confidence, entropy, logits.sum(-1, keepdim=True)]
    # The only wait for the device.
    table = torch.cat(columns, dim=1).cpu().numpy()
    if not np.isfinite(table[:, -1]).all():
        raise RlxError(
            "The model gave non-finite logits. Its weights are damaged or training diverged: "
            "check the checkpoint, or lower trainer.lr."
        )
    return list(map(Candidate, table[:, 0].astype(int).tolist(), *table[:, 1:-1].T.tolist()))


def _invert(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Where each row's running total passes its number: first among stretches of the row, then within one."""
    size = probabilities.shape[1]
    whole = size // _STRETCH * _STRETCH
    stretches = probabilities[:, :whole].unflatten(1, (whole // _STRETCH, _STRETCH))
    masses = torch.cat([stretches.sum(-1), probabilities[:, whole:].sum(-1, keepdim=True)], dim=1)
    stretch, rest = _search(masses, uniforms[:, None])
    columns = stretch * _STRETCH + torch.arange(_STRETCH, device=stretch.device)
    place, _ = _search(probabilities.gather(1, columns.clamp(max=size - 1)) * (columns < size), rest)
    return (stretch * _STRETCH + place).clamp(max=size - 1)


def _search(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each row reaches a share of its sum, and how far into it, as a share again."""
    # In float32, a running total near 1 would step over the rare tokens.
    totals = masses.cumsum(-1, dtype=torch.float64)
    goal = shares.clamp(max=_ALMOST_ALL) * totals[:, -1:]
    # The first entry that passes the goal, and has mass: a parallel sum may round up at an empty one.
    index = ((totals > goal) & (masses > 0)).byte().argmax(-1, keepdim=True)
    mass = masses.gather(1, index)
    return index, ((goal - totals.gather(1, index) + mass) / mass).clamp(min=0)


def _confidence(probabilities: Tensor, places: Tensor, target: str) -> Tensor:
    if target == "margin_confidence":
        # A filter may leave one token, whose runner-up has no probability.
        return -functional.pad(probabilities, (0, 1)).topk(2).values.diff()
    if target == "neg_entropy":
        return -torch.special.entr(probabilities).sum(-1, keepdim=True)
    if target in ("confidence", "random"):
        # A random score is drawn later, from the sequence's own generator.
        return probabilities.gather(1, places)
    raise ValueError(f"Unknown target {target!r}")


def _filter(logits: Tensor, top_k: int, top_p: float, top_p_first: bool) -> tuple[Tensor, Tensor | None]:
    """The logits that are left, in the order of their ids, and those ids unless every id has its column."""
    if top_k == 0 and top_p == 1:
        return logits, None
    kept, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p < 1:
        probabilities = logits.softmax(-1).gather(1, tokens) if top_p_first else kept.softmax(-1)
        # The token that crosses top_p stays.
        kept = kept.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    if top_k == 0:
        return torch.empty_like(logits).scatter_(1, tokens, kept), None
    tokens, order = tokens.sort()
    return kept.gather(1, order), tokens
