"""The one trainer: a model and its optimiser, on any number of ranks."""

import gc
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.models import lora
from rlx.models.policy import Policy
from rlx.models.writers import writer_for
from rlx.sampling.decoding import Decoding
from rlx.training import state
from rlx.training.batching import Example
from rlx.training.config import TrainerConfig
from rlx.training.engine import Engine, PlainEngine, trainable
from rlx.training.scorer import Scorer, require_finite
from rlx.world import World

# From a micro-batch and the log-probabilities of its scored tokens, end to end, to its part of the loss.
Loss = Callable[[Sequence[Example], Tensor], Tensor]


class Trainer(Scorer):
    """A scorer that learns. `freeze_backbone` trains a scalar head alone. `seed` draws new adapters."""

    def __init__(
        self,
        weights: Path,
        cfg: TrainerConfig,
        world: World,
        dtype: str,
        *,
        scalar_head: bool = False,
        freeze_backbone: bool = False,
        seed: int = 0,
    ) -> None:
        if freeze_backbone and not scalar_head:
            raise ValueError("Only a model with a scalar head can train with a frozen backbone.")
        super().__init__(weights, cfg, world, dtype, scalar_head=scalar_head)
        self._has_masters = self._like.dtype != torch.float32
        self._fit_adapter(seed)
        network = self._network
        if freeze_backbone:
            network.model.requires_grad_(False)
        recompute = cfg.memory.gradient_checkpointing
        network.start_training(self._like.is_cuda if recompute is None else recompute)
        # Noted first, because ZeRO-3 empties the parameters.
        self._shapes = {name: parameter.shape for name, parameter in trainable(network).items()}
        self._writer = writer_for(self.checkpoint, network, self._like.dtype)
        self._steps_taken = 0
        self._engine: Engine
        if world.size == 1:
            self._engine = PlainEngine(network, cfg)
        else:
            from rlx.training.zero import ZeroEngine

            self._engine = ZeroEngine(network, cfg, world)
        self._forward = self._engine.forward

    def _fit_adapter(self, seed: int) -> None:
        """Go on with a folder's adapters, add new ones, or merge them to train the whole model."""
        network, found = self._network, self.checkpoint.adapter
        if self.cfg.lora.rank is None:
            if found:
                lora.merge_adapter(network)
        elif not found:
            adapter = lora.choose_adapter(network, self.checkpoint, self.cfg.lora)
            lora.add_adapter(network, self.checkpoint, adapter, seed)
        elif found != lora.choose_adapter(network, self.checkpoint, self.cfg.lora):
            raise RlxError(
                f"The adapters in {self.checkpoint.folder} have rank {found.rank} and alpha {found.alpha:g}, "
                "on the layers in their config. Set trainer.lora to match, or start from the run's final/."
            )

    def step(self, examples: Sequence[Example], decoding: Decoding, loss: Loss) -> tuple[float, float]:
        """One optimiser step on the sum of `loss`. Returns that sum and the gradient's norm."""
        batches = self._deal(examples)
        sums = torch.zeros(2, dtype=torch.float64, device=self._like.device)
        for number, batch in enumerate(batches, start=1):
            logprobs = self._score(batch, decoding)
            part = loss(batch, logprobs) if batch else 0 * logprobs.sum()
            self._engine.backward(part, last=number == len(batches))
            sums += torch.stack([part, logprobs.sum()]).detach()
        total, logprob_total = map(sum, zip(*self.world.gather(sums.tolist()), strict=True))
        require_finite(self._output, math.isfinite(logprob_total))
        require_finite("loss", math.isfinite(total))
        norm = self._engine.step()
        require_finite("gradient", math.isfinite(norm))
        self._steps_taken += 1
        return total, norm

    def close(self) -> None:
        """Give back the memory of the model and its optimiser. The trainer is of no further use."""
        self._engine.close()
        del self._engine, self._forward, self._network, self._writer
        gc.collect()

    def save_weights(self, folder: Path) -> None:
        """Adapters alone, or whole weights in the layout that the model came in. In the compute dtype."""
        self._writer.write(folder, self._engine.weight, self.world)

    def save_state(self, folder: Path) -> None:
        state.save_state(folder, self._engine, self._shapes, self._steps_taken, self._has_masters, self.world)

    def load_state(self, folder: Path) -> None:
        """For a new trainer, made from the weights that were saved beside this state."""
        if self._steps_taken:
            raise RuntimeError("Only a trainer that has taken no step can load optimiser state.")
        self._steps_taken = state.load_state(folder, self._engine, self._shapes, self._has_masters)

    @torch.no_grad()
    def copy_weights_to(self, policy: Policy | None) -> None:
        """A rank that has no sampler takes part with None."""
        adapter = self._network.adapter
        if (
            policy is not None
            and adapter
            and policy.checkpoint.base.resolve() != self.checkpoint.base.resolve()
        ):
            raise ValueError("Adapters can be copied only to a policy that has the trainer's base model.")
        if policy is not None and policy.network.adapter != adapter:
            if adapter:
                lora.add_adapter(policy.network, self.checkpoint, adapter)
            else:
                lora.merge_adapter(policy.network)
        for name in self._shapes:
            weight = self._engine.weight(name)
            if policy is not None:
                policy.network.get_parameter(name).copy_(weight)
