"""The learning rate, as a function of the epoch and the step. It never depends on the run's `epochs`."""

import math
from statistics import fmean

from rlx.training.config import TrainerConfig


def rate(cfg: TrainerConfig, epoch: int, step: int, steps: int) -> float:
    """For one of an epoch's `steps`. Epochs count from 1, and steps from 0."""
    warmed = min(1, epoch / (cfg.warmup_epochs or 1))
    if cfg.schedule == "constant":
        return cfg.lr * warmed
    if cfg.schedule == "epoch_cosine":
        progress = step / (steps + 1)
    else:
        assert cfg.decay_epochs
        progress = min(1, max(0, epoch - 1 - cfg.warmup_epochs) / cfg.decay_epochs)
    left = 1 - progress if cfg.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return cfg.lr * warmed * (cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * left)


def mean_rate(cfg: TrainerConfig, epoch: int, steps: int) -> float:
    """Of an epoch's steps. With none, it is the rate that the first would have had."""
    rates = {rate(cfg, epoch, step, steps) for step in range(max(1, steps))}
    return fmean(rates)
