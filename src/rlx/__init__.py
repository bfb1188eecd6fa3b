"""Reinforcement-learning post-training for diffusion and autoregressive language models.

The names in `__all__` are public. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion

if TYPE_CHECKING:
    from rlx.controller.controller import RolloutController
    from rlx.models.loading import load_policy

__all__ = ["Completion", "Decoding", "RlxError", "RolloutController", "load_policy"]


def __getattr__(name: str) -> Any:
    # Deferred, so that launching and `rlx status` never import torch.
    if name == "load_policy":
        from rlx.models.loading import load_policy

        return load_policy
    if name == "RolloutController":
        from rlx.controller.controller import RolloutController

        return RolloutController
    raise AttributeError(f"module 'rlx' has no attribute {name!r}")
