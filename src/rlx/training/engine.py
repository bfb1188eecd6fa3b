"""What holds the weights and the optimiser: the interface, and its plain-torch form for a lone process."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from rlx.models.deferred import fill_all
from rlx.training.config import TrainerConfig

MOMENTS = ("exp_avg", "exp_avg_sq")
# The float32 weights behind bfloat16 ones.
MASTER = "master"


class Engine(Protocol):
    """Every method is collective. Tensors go in and out whole, by parameter name."""

    # Runs the network.
    forward: Callable[..., Tensor]

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradient, which is a sum over calls and ranks. `last` marks the call before `step`."""

    def step(self) -> float:
        """Apply the gradient and clear it. Returns its norm before clipping, which may not be finite."""

    def set_lr(self, lr: float) -> None: ...

    def weight(self, name: str) -> Tensor: ...

    def get_state(self, name: str, key: str) -> Tensor:
        """One of MOMENTS, or MASTER."""

    def set_state(self, name: str, key: str, value: Tensor) -> None: ...

    def create_state(self, steps: int) -> None:
        """Give a new optimiser zero moments for `set_state` to fill, as if it had taken `steps` steps."""

    def close(self) -> None:
        """Undo whatever would keep the network in memory."""


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def adamw(parameters: Iterable[Tensor], cfg: TrainerConfig) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        parameters,
        lr=cfg.lr,
        betas=(cfg.adam_beta1, cfg.adam_beta2),
        eps=cfg.adam_epsilon,
        weight_decay=cfg.weight_decay,
        fused=True,
    )


def _hand_over(master: Tensor, weight: Tensor) -> None:
    """As soon as a weight's gradient is there, so that the whole model's never exists twice."""
    assert weight.grad is not None
    gradient, weight.grad = weight.grad.to(master.device), None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)


class PlainEngine:
    def __init__(self, network: nn.Module, cfg: TrainerConfig) -> None:
        self.forward: Callable[..., Tensor] = network
        self._network = network
        fill_all(network)
        self._max_norm = cfg.max_grad_norm
        self._masters: dict[str, Tensor] = {}
        # (weight, master), where the optimiser cannot work on the weight itself.
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, weight in trainable(network).items():
            master = weight.to("cpu" if cfg.memory.offload else weight.device, torch.float32)
            if master is not weight:
                master = master.detach()
                self._copies.append((weight, master))
                weight.register_post_accumulate_grad_hook(partial(_hand_over, master))
            self._masters[name] = master
        self._optimizer = adamw(self._masters.values(), cfg)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    @torch.no_grad()
    def step(self) -> float:
        for master in self._masters.values():
            # A weight that no token reached, such as an idle expert's, still needs its optimiser state.
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        norm = float(torch.nn.utils.clip_grad_norm_(self._masters.values(), self._max_norm or math.inf))
        if math.isfinite(norm):
            self._optimizer.step()
            for weight, master in self._copies:
                weight.copy_(master)
        self._optimizer.zero_grad()
        return norm

    def set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr

    def weight(self, name: str) -> Tensor:
        return self._network.get_parameter(name).detach()

    def get_state(self, name: str, key: str) -> Tensor:
        master = self._masters[name]
        return master.detach() if key == MASTER else self._optimizer.state[master][key]

    def set_state(self, name: str, key: str, value: Tensor) -> None:
        self.get_state(name, key).copy_(value)

    def create_state(self, steps: int) -> None:
        for master in self._masters.values():
            moments = {key: torch.zeros_like(master) for key in MOMENTS}
            self._optimizer.state[master] = {"step": master.new_tensor(steps), **moments}

    def close(self) -> None:
        """Nothing outside it refers to the network."""
