"""What the objectives share that put an evidence lower bound (ELBO) in place of a response's likelihood."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from rlx.algorithms.interfaces import LossBatch, Response
from rlx.algorithms.losses import TokenLosses, clipped_gain, limited
from rlx.errors import require
from rlx.models.views import View


def noised(response: Response, positions: np.ndarray, weight: float | np.ndarray) -> View:
    """Hides and scores `positions`. Whatever lies past the likelihood is hidden, as it gives the end away."""
    beyond = np.arange(response.length, response.canvas)
    return View(np.concatenate([positions, beyond]), positions, weight)


def sequence_clip(
    batch: LossBatch,
    *,
    divisor: Tensor | float,
    penalty: Callable[[Tensor], Tensor],
    clip: float | None,
    clip_high: float | None,
    reference_kl_coef: float,
) -> TokenLosses:
    """PPO's clip on the ratio exp((ELBO - old ELBO) / divisor), plus `penalty` of ELBO - the reference's."""

    def elbo_above(others: Tensor) -> Tensor:
        return batch.sum(batch.view_weight * (batch.logprobs - others), over="response")

    ratio = limited(elbo_above(batch.old_logprobs) / divisor).exp()
    gain, is_clipped = clipped_gain(ratio, batch.advantages, clip, clip_high)
    if not reference_kl_coef:
        return -gain, {"clip_fraction": is_clipped}
    kl = penalty(elbo_above(batch.reference_logprobs))
    return reference_kl_coef * kl - gain, {"clip_fraction": is_clipped, "reference_kl": kl}


def at_rate(length: int, rate: float, rng: np.random.Generator, option: str) -> np.ndarray:
    """Each of `length` positions, with probability `rate`."""
    require(0 <= rate <= 1, f"trainer.masking_options.{option}", rate, "between 0 and 1")
    return np.flatnonzero(rng.random(length) < rate)


def require_count(option: str, value: object, most: int = 1000) -> None:
    fits = isinstance(value, int) and 1 <= value <= most
    require(fits, f"trainer.masking_options.{option}", value, f"a whole number from 1 to {most}")
