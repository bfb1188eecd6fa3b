"""From logits to candidate tokens."""

import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.sampling.strategies import Candidate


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
    if not logits.sum().isfinite():
        raise RlxError(
            "The model gave non-finite logits. Its weights are damaged or training diverged: "
            "check the checkpoint, or lower trainer.lr."
        )
    logprobs = logits.log_softmax(-1)
    allowed = logprobs.clone()
    if mask_id is not None:
        allowed[:, mask_id] = -torch.inf
    if decoding.temperature == 0:
        probabilities = logprobs.exp()
        tokens = allowed.argmax(-1, keepdim=True)
    else:
        probabilities = _filter(allowed, decoding.top_k, decoding.top_p, top_p_first).softmax(-1)
        # In float32, a running total near 1 would step over the rare tokens.
        totals = probabilities.cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(totals, uniforms[:, None] * totals[:, -1:], right=True)
        if untempered_confidence:
            probabilities = (logits * decoding.temperature).softmax(-1)
    confidence = _confidence(probabilities, tokens, decoding.target)
    entropy = torch.zeros_like(confidence)
    if decoding.strategy == "entropy_bounded":
        entropy = torch.special.entr(probabilities).sum(-1, keepdim=True)
    rows = torch.cat([tokens.double(), logprobs.gather(1, tokens), confidence, entropy], dim=1).tolist()
    return [Candidate(int(token), *numbers) for token, *numbers in rows]


def _confidence(probabilities: Tensor, tokens: Tensor, target: str) -> Tensor:
    if target == "margin_confidence":
        return -probabilities.topk(2).values.diff()
    if target == "neg_entropy":
        return -torch.special.entr(probabilities).sum(-1, keepdim=True)
    return probabilities.gather(1, tokens)


def _filter(logits: Tensor, top_k: int, top_p: float, top_p_first: bool) -> Tensor:
    if top_k == 0 and top_p == 1:
        return logits
    kept, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p < 1:
        probabilities = logits.softmax(-1).gather(1, tokens) if top_p_first else kept.softmax(-1)
        # The token that crosses top_p stays.
        kept = kept.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens, kept)
