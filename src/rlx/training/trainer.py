"""The one trainer: a model and its optimiser, on any number of ranks."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.meter import counted
from rlx.models import lora
from rlx.models.expert_load import ExpertLoad, load_metrics
from rlx.models.policy import Policy
from rlx.models.saving import Snapshot
from rlx.models.writers import writer_for
from rlx.sampling.decoding import Decoding
from rlx.training import state
from rlx.training.config import TrainerConfig
from rlx.training.engine import Engine, PlainEngine, trainable
from rlx.training.examples import Example, Scores, by_example
from rlx.training.schedule import rate
from rlx.training.scorer import Scorer, require_finite
from rlx.training.snapshots import PER_TOKEN
from rlx.world import World

# From examples and the outputs for their scored tokens, end to end, to their part of the loss, and to any
# statistics that are to be summed.
Loss = Callable[[Sequence[Example], Tensor], tuple[Tensor, Mapping[str, Tensor]]]
_OUTPUTS = "outputs"


class Trainer(Scorer):
    """A scorer that learns. `freeze_backbone` trains a scalar head alone. `seed` draws new adapters."""

    _defers_weights = True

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
        network.start_training(cfg.memory.gradient_checkpointing)
        # Noted first, because ZeRO-3 empties the parameters.
        self._shapes = {name: parameter.shape for name, parameter in trainable(network).items()}
        self._writer = writer_for(self.checkpoint, network, self._like.dtype)
        self._expert_load = ExpertLoad(network)
        self._steps_taken = 0
        self._has_entropy = not scalar_head
        # The epoch that its steps belong to, for the schedule. A warm start has none, and a constant rate.
        self.epoch = 0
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

    def schedule(self, step: int, steps: int) -> None:
        """Set the rate for one of the epoch's steps."""
        if self.epoch:
            self._engine.set_lr(rate(self.cfg, self.epoch, step, steps))

    def step(
        self, examples: Sequence[Example], decoding: Decoding, loss: Loss, entropy: bool = False
    ) -> dict[str, float]:
        """One optimiser step on the sum of `loss` over micro-batches.

        Returns `loss`, `grad_norm`, `tokens` and the statistics, each summed over all ranks. A policy's
        entropy is always among them. With `entropy`, it also reaches `loss`, as a second column.
        """
        batches, mine = self._deal(examples), []
        for number, batch in enumerate(counted("micro-batches", batches), start=1):
            with self._expert_load.counting():
                outputs = self._run(batch, decoding, entropy or (self._has_entropy and "detached"))
            measured = {PER_TOKEN + "entropy": outputs[:, 1]} if self._has_entropy and batch else {}
            if self._has_entropy and not entropy:
                outputs = outputs[:, 0]
            part, statistics = loss(batch, outputs) if batch else (0 * outputs.sum(), {})
            self._engine.backward(part, last=number == len(batches))
            found = {**measured, **statistics, "loss": part, _OUTPUTS: outputs}
            mine += [(name, value.detach().sum()) for name, value in found.items()]
        sums: dict[str, float] = defaultdict(float)
        for share in self.world.gather([(name, float(value)) for name, value in mine]):
            for name, value in share:
                sums[name] += value
        require_finite(self._output, math.isfinite(sums.pop(_OUTPUTS, 0)))
        require_finite("loss", math.isfinite(sums["loss"]))
        sums["grad_norm"] = self._engine.step()
        require_finite("gradient", math.isfinite(sums["grad_norm"]))
        self._steps_taken += 1
        tokens = sum(example.scored_tokens for example in examples)
        loads = load_metrics(self.world.gather(self._expert_load.take()))
        return dict(sums, tokens=tokens) | {PER_TOKEN + name: load * tokens for name, load in loads.items()}

    def pooled_step(
        self, examples: Sequence[Example], decoding: Decoding, loss: Loss, entropy: bool = False
    ) -> dict[str, float]:
        """As `step`, for a loss that must see all the examples at once, whatever their passes and ranks.

        A pass without gradient gives the loss's slope in each output. By the chain rule, the outputs weighted
        by those slopes have exactly the loss's gradient, and that sum can be taken a micro-batch at a time.
        """
        scores = self.score(examples, decoding, entropy)
        outputs = torch.from_numpy(np.concatenate([scores[each.index] for each in examples])).requires_grad_()
        total, statistics = loss(examples, outputs)
        (slopes,) = torch.autograd.grad(total, outputs)
        sums = {name: float(value.detach().sum()) for name, value in {**statistics, "loss": total}.items()}
        require_finite("loss", math.isfinite(sums["loss"]))
        taken = self.step_along(examples, decoding, by_example(slopes.numpy(), examples), entropy)
        return taken | self.world.broadcast(sums)

    def step_along(
        self, examples: Sequence[Example], decoding: Decoding, slopes: Scores, entropy: bool = False
    ) -> dict[str, float]:
        """One step on a loss whose slope in each output is known."""

        def weighted(batch: Sequence[Example], outputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            own = outputs.new_tensor(np.concatenate([slopes[each.index] for each in batch]))
            return (outputs * own).sum(), {}

        return self.step(examples, decoding, weighted, entropy)

    def close(self) -> None:
        """Give back the memory of the model and its optimiser. The trainer is of no further use."""
        self._engine.close()
        del self._engine, self._forward, self._network, self._writer, self._expert_load
        gc.collect()

    def save_weights(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        """Adapters alone, or whole weights in the layout that the model came in. In the compute dtype."""
        self._writer.write(folder, self._engine.weight, self.world, snapshot)

    def save_state(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        state.save_state(
            folder, self._engine, self._shapes, self._steps_taken, self._has_masters, self.world, snapshot
        )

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
