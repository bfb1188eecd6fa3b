"""On-policy distillation: the student samples, and a token is as good as the teacher finds it likelier."""

import math

from rlx.algorithms.interfaces import LossBatch, loss_function
from rlx.algorithms.losses import TokenLosses, limited
from rlx.errors import require


@loss_function(needs=["teacher_logprobs"], pools_over="token")
def loss(batch: LossBatch, *, kappa: float = 1.0, reward_weight: float = 0.0) -> TokenLosses:
    for name, value in (("kappa", kappa), ("reward_weight", reward_weight)):
        require(0 <= value < math.inf, f"trainer.loss_options.{name}", value, "a finite number, 0 or more")
    # Its mean over the student's own tokens estimates KL(student, teacher).
    reverse_kl = batch.old_logprobs - batch.teacher_logprobs
    ratio = limited(batch.logprobs - batch.old_logprobs).exp()
    gain = ratio * (reward_weight * batch.advantages - kappa * reverse_kl)
    return -batch.view_weight * gain, {"teacher_kl": reverse_kl}
