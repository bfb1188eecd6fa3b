"""Losses over tokens. They know no model, micro-batch or rank."""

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
    kl: Tensor
    clipped: Tensor


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    cfg: TrainerConfig,
    kl_scale: Tensor | float = 1.0,
) -> TokenLosses:
    """PPO's clipped objective, plus the k3 estimate of the KL divergence. Every tensor is [tokens]."""
    log_ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    assert cfg.clip is not None
    high = cfg.clip if cfg.clip_high is None else cfg.clip_high
    plain, limited = ratio * advantages, ratio.clamp(1 - cfg.clip, 1 + high) * advantages
    kl = torch.expm1(-log_ratio) + log_ratio
    return TokenLosses(cfg.kl_coef * kl_scale * kl - torch.minimum(plain, limited), kl, limited < plain)


class Weight(NamedTuple):
    # Of each of an example's tokens in the epoch's loss.
    token: float
    # What multiplies its KL term besides.
    kl_scale: float = 1.0


def token_weights(examples: Sequence[Example], average_over: str, full_attention: bool) -> list[Weight]:
    """A weight for each of an epoch's examples."""
    counts = [len(example.trace.scored) for example in examples]
    if average_over == "tokens":
        return [Weight(1 / sum(counts))] * len(examples)
    if average_over == "sequences":
        lengths: Counter[int] = Counter()
        for example, count in zip(examples, counts, strict=True):
            lengths[example.response] += count
        return [Weight(1 / (len(lengths) * lengths[example.response])) for example in examples]
    rows = sum(example.rows for example in examples)
    if full_attention:
        # An example is one row, whose objective is a mean over its tokens and whose KL term is a sum.
        return [Weight(1 / (rows * count), kl_scale=count) for count in counts]
    longest = max(len(example.trace.completion.tokens) for example in examples)
    return [Weight(1 / (rows * longest))] * len(examples)
