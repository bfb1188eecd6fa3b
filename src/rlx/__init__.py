"""Reinforcement-learning post-training for diffusion and autoregressive language models.

The names in `__all__` are public. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion

if TYPE_CHECKING:
    from rlx.algorithms.interfaces import Group, LossBatch, Response, loss_function
    from rlx.controller.controller import RolloutController
    from rlx.environments.step import Step
    from rlx.models.views import View
    from rlx.runs.usage import load_policy
    from rlx.sampling.strategies import Block

__all__ = [
    "Block",
    "Completion",
    "Decoding",
    "Group",
    "LossBatch",
    "Response",
    "RlxError",
    "RolloutController",
    "Step",
    "View",
    "load_policy",
    "loss_function",
]

# Imported on first use, so that launching and `rlx status` never import torch.
_DEFERRED = {
    "Block": "sampling.strategies",
    "RolloutController": "controller.controller",
    "Step": "environments.step",
    "View": "models.views",
    "load_policy": "runs.usage",
    **dict.fromkeys(["Group", "LossBatch", "Response", "loss_function"], "algorithms.interfaces"),
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'rlx' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlx.{_DEFERRED[name]}"), name)
