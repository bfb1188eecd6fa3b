"""How evenly a mixture of experts spreads its tokens. Routing that collapses shows here first."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rlx.models.network import Network

# By layer, the number of tokens that chose each expert.
Counts = Mapping[int, np.ndarray]


class ExpertLoad:
    """Counts nothing for a dense model, a value model or one on the plain path."""

    def __init__(self, network: Any) -> None:
        self._model = network.model
        layers = getattr(network.model, "layers", ()) if isinstance(network, Network) else ()
        self._experts = {
            number: layer.mlp.experts
            for number, layer in enumerate(layers)
            if hasattr(getattr(layer, "mlp", None), "experts")
        }
        self._counts: dict[int, Tensor] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For a forward pass alone, since a backward pass may run layers again."""
        with ExitStack() as hooks:
            if self._experts:
                hooks.enter_context(
                    self._model.register_forward_pre_hook(self._note_tokens, with_kwargs=True)
                )
            for layer, experts in self._experts.items():
                hooks.enter_context(experts.register_forward_pre_hook(partial(self._count, layer)))
            yield

    def take(self) -> Counts:
        """The counts since the last call."""
        counts, self._counts = self._counts, {}
        return {layer: each.cpu().numpy() for layer, each in counts.items()}

    def _note_tokens(self, model: Any, arguments: Any, named: dict[str, Tensor]) -> None:
        # Padding is token 0 at position 0, and would all go to the same experts.
        self._real = (named["input_ids"][0] | named["position_ids"][0]) != 0

    def _count(self, layer: int, experts: Any, arguments: Sequence[Tensor]) -> None:
        chosen = arguments[1]
        counts = self._counts.setdefault(layer, chosen.new_zeros(experts.num_experts))
        counts.index_add_(0, chosen.flatten(), self._real.long().repeat_interleave(chosen.shape[1]))


def load_metrics(shares: Sequence[Counts]) -> dict[str, float]:
    """From all ranks' counts. A load is the busiest expert's tokens over the mean, so 1 is even."""
    counts = {layer: np.sum([share[layer] for share in shares], axis=0) for layer in shares[0]}
    loads = {layer: float(each.max() / each.mean()) for layer, each in counts.items() if each.any()}
    if not loads:
        return {}
    return {
        "experts/max_load": max(loads.values()),
        "experts/idle": float(np.mean([each == 0 for each in counts.values()])),
        **{f"experts/load/{layer}": load for layer, load in loads.items()},
    }
