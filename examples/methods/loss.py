"""A smooth gate in place of PPO's clip, after SAPO (arXiv:2511.20347).

python launch.py experiment=quickstart trainer.loss=examples/methods/loss.py:soft_clip
"""

import torch

import rlx


@rlx.loss_function(pools_over="token")
def soft_clip(batch: rlx.LossBatch, sharpness: float = 1.0) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The gradient is PPO's at a ratio of 1, and fades as the ratio moves away."""
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    gate = torch.sigmoid(sharpness * (ratio - 1))
    loss = -batch.view_weight * batch.advantages * gate * 4 / sharpness
    return loss, {"gate_slope": 4 * gate * (1 - gate)}
