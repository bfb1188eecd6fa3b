"""The engine for several ranks: DeepSpeed ZeRO around torch's AdamW."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlx.errors import require_choice
from rlx.imports import without
from rlx.models.deferred import fill, fill_all
from rlx.models.layout import filler_layout
from rlx.models.network import Backbone
from rlx.models.plain import score_for
from rlx.training.config import TrainerConfig
from rlx.training.engine import MASTER, adamw, trainable
from rlx.world import World

# DeepSpeed chooses its device at import. Left alone, it takes a GPU that torch cannot use.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
# Its log keeps the standard output that it finds at import, and ours is for results. MLflow, which
# takes longer to import than all the rest, is only for its autotuner.
with contextlib.redirect_stdout(sys.stderr), without("mlflow"):
    import deepspeed
    from deepspeed import utils as fragments
logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
# On a CPU it would spend minutes compiling an optional operator, if it found a compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# Elements that are communicated at once.
_BUCKET = 10**8
# An environment variable, as RLX_ATTENTION is.
OVERLAP = "RLX_OVERLAP"


class ZeroEngine:
    def __init__(self, network: Backbone, cfg: TrainerConfig, world: World) -> None:
        self._network = network
        self._world = world
        self._splits_weights = cfg.memory.zero_stage == 3
        self._like = next(network.parameters()).new_empty(0)
        if self._like.is_cuda:
            # DeepSpeed takes this for the device's index, which it is not where Slurm binds GPUs to tasks.
            os.environ["LOCAL_RANK"] = str(self._like.device.index)
        settings = _settings(network, cfg)
        if not self._splits_weights:
            fill_all(network)
        # Ranks finish reading their weights at different times, and a long wait in NCCL times out.
        world.barrier()
        with contextlib.redirect_stdout(sys.stderr):
            if self._splits_weights:
                _read_shares(network, settings)
            self._optimizer = adamw(trainable(network).values(), cfg)
            self._engine, *_ = deepspeed.initialize(model=network, optimizer=self._optimizer, config=settings)
        self.forward: Callable[..., Tensor] = self._engine

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        # DeepSpeed averages over ranks, and our losses are already shares of a global mean.
        self._engine.backward(loss * self._world.size)
        if not last:
            # Only counts the micro-batch.
            self._engine.step()

    def step(self) -> float:
        self._engine.step()
        # DeepSpeed reports a non-finite gradient by skipping the step, or by a norm of -1.
        if not self._engine.was_step_applied():
            return math.nan
        norm = float(self._engine.get_global_grad_norm())
        return norm if norm >= 0 else math.nan

    def set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr

    def weight(self, name: str) -> Tensor:
        parameter = self._network.get_parameter(name)
        if not self._splits_weights:
            return parameter.detach()
        if parameter.requires_grad:
            return self.get_state(name, MASTER).to(parameter.dtype)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()

    def get_state(self, name: str, key: str) -> Tensor:
        parameter = self._network.get_parameter(name)
        if key == MASTER:
            return fragments.safe_get_full_fp32_param(parameter).detach()
        return fragments.safe_get_full_optimizer_state(parameter, key)

    def set_state(self, name: str, key: str, value: Tensor) -> None:
        """Touches only this rank's part of `value`, so a mapped file is read only there."""
        parameter = self._network.get_parameter(name)
        set_master, set_moment = fragments.safe_set_full_fp32_param, fragments.safe_set_full_optimizer_state
        if self._splits_weights:
            # At stage 3 the setters of whole tensors fail unless the rank count divides their size.
            set_master, set_moment = (
                fragments.safe_set_local_fp32_param,
                fragments.safe_set_local_optimizer_state,
            )
            size = math.ceil(value.numel() / self._world.size)
            part = value.flatten()[self._world.rank * size : (self._world.rank + 1) * size]
            value = torch.nn.functional.pad(part, (0, size - len(part)))
        if key == MASTER:
            set_master(parameter, value)
        else:
            set_moment(parameter, value, key)

    def create_state(self, steps: int) -> None:
        # DeepSpeed links parameters to their moments in its first step. So take one that changes nothing.
        (group,) = self._optimizer.param_groups
        rate, group["lr"] = group["lr"], 0.0
        score = score_for(self._network)
        self.backward(0 * score(self.forward, [filler_layout()], 1.0, self._like).sum(), last=True)
        self.step()
        group["lr"] = rate
        for state in self._optimizer.state.values():
            state["step"].fill_(steps)

    def close(self) -> None:
        # Its hooks tie the parameters to the optimiser where the garbage collector cannot see.
        self._engine.destroy()


def _read_shares(network: nn.Module, settings: dict[str, Any]) -> None:
    """Read one parameter at a time, and keep only this rank's share of it."""
    first, *rest = network.parameters()
    fill(first)
    deepspeed.init_distributed(verbose=False)
    deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=settings, dtype=first.dtype)
    for parameter in rest:
        fill(parameter)
        first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]


def _settings(network: nn.Module, cfg: TrainerConfig) -> dict[str, Any]:
    # Buckets are allocated whole, however small the model.
    bucket = min(_BUCKET, sum(parameter.numel() for parameter in network.parameters()))
    zero: dict[str, Any] = {"stage": cfg.memory.zero_stage, "reduce_bucket_size": bucket}
    overlap = os.environ.get(OVERLAP, "0")
    require_choice(OVERLAP, overlap, ("0", "1"))
    # Stage 3 always sends gradients during the backward pass, and stage 1 sends them only once a step.
    if overlap == "1" and cfg.memory.zero_stage == 2:
        zero["overlap_comm"] = True
    if cfg.memory.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "zero_optimization": zero,
        # Micro-batches vary in number, so `backward` marks the last one itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": cfg.max_grad_norm,
        "bf16": {"enabled": next(network.parameters()).dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        # DeepSpeed's own CPU optimiser needs a compiler on every node.
        "zero_force_ds_cpu_optimizer": False,
    }
