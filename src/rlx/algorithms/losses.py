"""The built-in losses. Every tensor is [tokens], and none knows of a model, a micro-batch or a rank."""

import torch
from torch import Tensor

from rlx.algorithms.interfaces import LossBatch

_MAX_LOG_RATIO = 10.0

# A loss for each token, and statistics whose means over tokens are logged.
TokenLosses = tuple[Tensor, dict[str, Tensor]]


def clipped(
    batch: LossBatch,
    *,
    clip: float | None = 0.2,
    clip_high: float | None = None,
    sequence_ratio: bool = False,
    kl_coef: float = 0.0,
    sum_kl_over_view: bool = False,
    reference_kl_coef: float | None = None,
    weigh_reference_kl: bool = False,
) -> TokenLosses:
    """PPO's clipped objective, with KL penalties towards the epoch's start and towards the reference."""
    log_ratio = limited(batch.logprobs - batch.old_logprobs)
    ratio = token_ratio = log_ratio.exp()
    if sequence_ratio:
        # GSPO-token: the response's value with the token's own slope, so tokens may differ in advantage.
        mean = batch.mean(batch.logprobs.detach() - batch.old_logprobs, over="response")
        ratio = (limited(mean) + (batch.logprobs - batch.logprobs.detach())).exp()
    gain, is_clipped = clipped_gain(ratio, batch.advantages, clip, clip_high)

    kl = kl_estimate(log_ratio)
    # Where the loss is a mean over each view, this makes the KL term a sum, as in TraceRL.
    kl_scale = batch.sum(torch.ones_like(kl), over="view") if sum_kl_over_view else 1.0
    loss = kl_coef * kl_scale * kl - batch.staleness_weight * gain
    statistics = {"kl": kl, "clip_fraction": is_clipped}
    if reference_kl_coef is not None:
        statistics["reference_kl"] = penalty = kl_estimate(batch.logprobs - batch.reference_logprobs)
        loss = loss + reference_kl_coef * (token_ratio * penalty if weigh_reference_kl else penalty)
    return batch.view_weight * loss, statistics


def clipped_gain(
    ratio: Tensor, advantages: Tensor, clip: float | None, clip_high: float | None
) -> tuple[Tensor, Tensor]:
    """min(r A, clip(r) A), and where the clip took effect."""
    gain = unclipped = ratio * advantages
    if clip is not None:
        gain = torch.minimum(unclipped, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)
    return gain, gain < unclipped


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> TokenLosses:
    """Half the squared error, which a value cannot lower by moving further than `clip` from `old`."""
    plain = (values - returns).square()
    held_back = (values.clamp(old - clip, old + clip) - returns).square()
    return torch.maximum(plain, held_back) / 2, {"clip_fraction": held_back > plain}


def staleness_weight(old: Tensor, behaviour: Tensor, cap: float | None, mode: str) -> tuple[Tensor, Tensor]:
    """Decoupled PPO's weight for tokens that older weights drew, and which of them exceed the cap."""
    weight = limited(old - behaviour).exp()
    capped = weight > (cap or torch.inf)
    return weight.masked_fill(capped, {"mask": 0, "clamp": cap or 0}[mode]), capped


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(p, q), from log p - log q at tokens that p drew."""
    log_ratio = limited(log_ratio)
    return torch.expm1(-log_ratio) + log_ratio


def limited(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
