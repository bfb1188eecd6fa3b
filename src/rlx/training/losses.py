"""Losses over tokens. They know no model family, micro-batch or rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlx.training.config import TrainerConfig

_MAX_LOG_RATIO = 10.0


class TokenLosses(NamedTuple):
    loss: Tensor
    kl: Tensor
    clipped: Tensor


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cfg: TrainerConfig
) -> TokenLosses:
    """PPO's clipped objective, plus the k3 estimate of the KL divergence. Every tensor is [tokens]."""
    log_ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    high = cfg.clip if cfg.clip_high is None else cfg.clip_high
    plain, limited = ratio * advantages, ratio.clamp(1 - cfg.clip, 1 + high) * advantages
    kl = torch.expm1(-log_ratio) + log_ratio
    return TokenLosses(cfg.kl_coef * kl - torch.minimum(plain, limited), kl, limited < plain)


def token_weights(lengths: Sequence[int], rows: Sequence[int], average_over: str) -> list[float]:
    """For each of an epoch's responses, the weight of each of its tokens in the epoch's loss."""
    if average_over == "sequences":
        return [1 / (len(lengths) * length) for length in lengths]
    total = sum(rows) * max(lengths) if average_over == "rows" else sum(lengths)
    return [1 / total] * len(lengths)
