"""How rlx takes over a stock model's attention."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from rlx.kernels import Attend

# A model built with this implementation calls the `attend` that its forward pass was given.
# transformers builds no mask for an implementation that it does not know.
DELEGATED = "rlx"


def _delegate(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: Attend,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(DELEGATED, _delegate)
