"""CISPO (arXiv:2506.13585): the ratio is a capped weight on a token's gradient, so no token drops out."""

from rlx.algorithms.interfaces import LossBatch, loss_function
from rlx.algorithms.losses import TokenLosses, limited
from rlx.errors import require


@loss_function(pools_over="token")
def loss(batch: LossBatch, *, cap: float = 5.0) -> TokenLosses:
    require(cap >= 1, "trainer.loss_options.cap", cap, "1 or more: it is the largest ratio, not an epsilon")
    ratio = limited(batch.logprobs.detach() - batch.old_logprobs).exp()
    gain = ratio.clamp(max=cap) * batch.advantages * batch.logprobs
    return -batch.view_weight * gain, {"clip_fraction": ratio > cap}
