"""Losses over tokens, and each token's weight in their sum. They know no model, micro-batch or rank."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlx.training.batching import Example
from rlx.training.config import TrainerConfig

_MAX_LOG_RATIO = 10.0


class TokenLosses(NamedTuple):
    loss: Tensor
    # What is averaged over tokens into metrics, by name.
    statistics: dict[str, Tensor]


def policy_loss(
    logprobs: Tensor,
    old: Tensor,
    advantages: Tensor,
    cfg: TrainerConfig,
    *,
    kl_scale: Tensor | float = 1.0,
    sequence_log_ratio: Tensor | None = None,
    behaviour: Tensor | None = None,
    reference: Tensor | None = None,
) -> TokenLosses:
    """PPO's clipped objective and the KL penalties. Every tensor is [tokens].

    `old`, `behaviour` and `reference` are log-probabilities under the policy at the epoch's start, the stale
    one that drew the tokens, and the frozen one.
    """
    log_ratio = _limited(logprobs - old)
    ratio = token_ratio = log_ratio.exp()
    if sequence_log_ratio is not None:
        # The response's value with the token's own slope, so that a response may span several passes.
        ratio = (_limited(sequence_log_ratio) + (logprobs - logprobs.detach())).exp()
    gain = plain = ratio * advantages
    if cfg.clip is not None:
        high = cfg.clip if cfg.clip_high is None else cfg.clip_high
        gain = torch.minimum(plain, ratio.clamp(1 - cfg.clip, 1 + high) * advantages)
    kl = kl_estimate(log_ratio)
    statistics = {"kl": kl, "clip_fraction": gain < plain}
    if behaviour is not None:
        weight = _limited(old - behaviour).exp()
        if cfg.lag_cap is not None:
            statistics["capped_fraction"] = capped = weight > cfg.lag_cap
            weight = weight.masked_fill(capped, cfg.lag_cap if cfg.lag_cap_mode == "clamp" else 0)
        gain = weight * gain
    loss = cfg.kl_coef * kl_scale * kl - gain
    if reference is not None:
        statistics["reference_kl"] = penalty = kl_estimate(logprobs - reference)
        if cfg.reference_kl_in != "returns":
            weighted = cfg.reference_kl_in == "weighted_loss"
            loss = loss + cfg.reference_kl_coef * (token_ratio * penalty if weighted else penalty)
    return TokenLosses(loss, statistics)


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> TokenLosses:
    """Half the squared error, which a value cannot lower by moving further than `clip` from `old`."""
    plain = (values - returns).square()
    limited = (values.clamp(old - clip, old + clip) - returns).square()
    return TokenLosses(torch.maximum(plain, limited) / 2, {"clip_fraction": limited > plain})


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(p, q), from log p - log q at tokens that p drew."""
    log_ratio = _limited(log_ratio)
    return torch.expm1(-log_ratio) + log_ratio


def _limited(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


class Weight(NamedTuple):
    # Of each of an example's tokens in the epoch's loss.
    token: float
    # What multiplies its KL term besides.
    kl_scale: float = 1.0


def token_weights(
    examples: Sequence[Example], group_sizes: Sequence[int], cfg: TrainerConfig, family: str, max_tokens: int
) -> list[Weight]:
    """A weight for each of an epoch's examples, whose responses are numbered group after group."""
    if not examples:
        return []
    counts = [len(example.trace.scored) for example in examples]
    lengths: Counter[int] = Counter()
    for example, count in zip(examples, counts, strict=True):
        lengths[example.response] += count
    if cfg.average_over == "tokens":
        return [Weight(1 / sum(counts))] * len(examples)
    if cfg.average_over == "max_tokens":
        return [Weight(1 / (len(lengths) * max_tokens))] * len(examples)
    if cfg.average_over == "sequences":
        return [Weight(1 / (len(lengths) * lengths[example.response])) for example in examples]
    if cfg.average_over == "nodes":
        sizes = [size for size in group_sizes for _ in range(size)]
        return [Weight(1 / (len(group_sizes) * sizes[example.response])) for example in examples]
    rows = sum(example.rows for example in examples) if cfg.masking == "trace" else len(examples)
    if family == "full_attention":
        # An example is one row, whose objective is a mean over its tokens and whose KL term is a sum.
        return [Weight(1 / (rows * count), kl_scale=count) for count in counts]
    longest = max(len(example.trace.completion.tokens) for example in examples)
    return [Weight(1 / (rows * longest))] * len(examples)
