"""The one trainer: a model and its optimiser, on any number of ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint
from rlx.models.families import family_for
from rlx.models.layout import filler_layout
from rlx.models.network import choose_device, choose_dtype, load_network
from rlx.models.packing import score
from rlx.models.policy import Policy
from rlx.models.saving import WeightsWriter
from rlx.models.traces import Replay
from rlx.sampling.decoding import Decoding
from rlx.training import state
from rlx.training.batching import Example, micro_batches, split_by_work
from rlx.training.config import TrainerConfig
from rlx.training.engine import Engine, PlainEngine
from rlx.training.epoch import Epoch, Progress
from rlx.trajectory import Completion, Trajectory
from rlx.world import World

# From a micro-batch and the log-probabilities of its scored tokens, end to end, to its part of the loss.
Loss = Callable[[Sequence[Example], Tensor], Tensor]


class Trainer:
    """Every method is collective: all ranks call it, with the same arguments."""

    def __init__(self, weights: Path, cfg: TrainerConfig, world: World, dtype: str) -> None:
        cfg.check()
        self.cfg = cfg
        self.world = world
        self.dtype = dtype
        self.checkpoint = read_checkpoint(weights)
        self._family = family_for(self.checkpoint)
        device = choose_device()
        self._like = torch.empty(0, dtype=choose_dtype(dtype, device), device=device)
        self._has_masters = self._like.dtype != torch.float32
        network = load_network(self.checkpoint, self._like.dtype, device).train()
        recompute = cfg.memory.gradient_checkpointing
        if recompute or (recompute is None and device.type == "cuda"):
            network.model.activation_checkpointing_enable({"use_reentrant": False})
        # Noted first, because ZeRO-3 empties the parameters.
        self._shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
        sizes = {name: tensor.numel() for name, tensor in network.state_dict().items()}
        self._writer = WeightsWriter(self.checkpoint, self._like.dtype, sizes)
        self._steps_taken = 0
        self._engine: Engine
        if world.size == 1:
            self._engine = PlainEngine(network, cfg)
        else:
            from rlx.training.zero import ZeroEngine

            self._engine = ZeroEngine(network, cfg, world)

    def update(
        self,
        trajectories: Sequence[Trajectory],
        decoding: Decoding,
        seed: int,
        resume: dict[str, Any] | None = None,
    ) -> Iterator[Progress]:
        """Train on an epoch's graded trajectories, yielding wherever it could be resumed.

        With no learning signal it yields once and changes nothing. `resume` is a `Progress.snapshot()`.
        """
        self.cfg.check_family(self.checkpoint.family)
        return Epoch(self, trajectories, decoding, seed).run(resume)

    def measure(
        self, pairs: Sequence[tuple[list[int], Completion]], decoding: Decoding, replay: Replay
    ) -> list[Example]:
        """Examples for (prompt, completion) pairs, in their order. Each rank lays out only its share."""
        traces = [
            (response, trace)
            for response, pair in enumerate(pairs)
            for trace in self._family.traces(*pair, decoding, replay)
        ]
        layouts = (self._family.layout(trace, decoding) for _, trace in self.world.share(traces))
        sizes = self.world.gather(
            [(len(layout.prefix), len(layout.tokens), layout.rows) for layout in layouts]
        )
        examples = []
        for index, (response, trace) in enumerate(traces):
            shared, own, rows = sizes[index % self.world.size][index // self.world.size]
            examples.append(
                Example(
                    index=index,
                    response=response,
                    trace=trace,
                    shared_tokens=shared,
                    own_tokens=own,
                    rows=rows,
                )
            )
        return examples

    @torch.no_grad()
    def logprobs(self, examples: Sequence[Example], decoding: Decoding) -> dict[int, Tensor]:
        """This rank's share of the examples' log-probabilities, by index. `step` deals the same shares."""
        found: dict[int, Tensor] = {}
        for batch in self._deal(examples):
            logprobs = self._score(batch, decoding).cpu()
            if batch:
                parts = logprobs.split([len(example.trace.scored) for example in batch])
                found |= {example.index: part for example, part in zip(batch, parts, strict=True)}
        finite = all(part.isfinite().all() for part in found.values())
        _require_finite("log-probability", not self.world.any(not finite))
        return found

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
        _require_finite("log-probability", math.isfinite(logprob_total))
        _require_finite("loss", math.isfinite(total))
        norm = self._engine.step()
        _require_finite("gradient", math.isfinite(norm))
        self._steps_taken += 1
        return total, norm

    def save_weights(self, folder: Path) -> None:
        """Whole weights, in the compute dtype and in the layout that the model came in."""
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
        for name in self._shapes:
            weight = self._engine.weight(name)
            if policy is not None:
                policy.network.get_parameter(name).copy_(weight)

    def _deal(self, examples: Sequence[Example]) -> list[list[Example]]:
        """This rank's micro-batches. ZeRO communicates in every pass, so empty ones make up the number."""
        budget = self.cfg.memory.micro_batch_tokens
        plans = [micro_batches(share, budget) for share in split_by_work(examples, self.world.size)]
        mine = plans[self.world.rank]
        return mine + [[] for _ in range(max(map(len, plans)) - len(mine))]

    def _score(self, batch: Sequence[Example], decoding: Decoding) -> Tensor:
        layouts = [self._family.layout(each.trace, decoding) for each in batch]
        return score(self._engine.forward, layouts or [filler_layout()], decoding.temperature, self._like)


def _require_finite(what: str, finite: bool) -> None:
    if not finite:
        raise RlxError(
            f"Training met a non-finite {what}. The weights are damaged or training diverged: "
            "check the checkpoint and the rewards' scale, or lower trainer.lr."
        )
