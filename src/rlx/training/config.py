"""Settings of training. docs/algorithms.md has the formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rlx.errors import RlxError, require, require_choice
from rlx.models.config import LoraConfig
from rlx.training.preferences.config import PreferenceConfig


def _require_each(
    cfg: object, key: str, names: list[str], holds: Callable[[float], bool], expected: str
) -> None:
    for name in names:
        value = getattr(cfg, name)
        require(value is None or holds(value), f"{key}.{name}", value, expected)


@dataclass(kw_only=True)
class MemoryConfig:
    """How the work is fitted onto the hardware. Nothing here changes the mathematics."""

    # Tokens in one forward pass, counting noised copies. A longer sequence gets a pass to itself.
    micro_batch_tokens: int = 8192
    # What several ranks split between them: 1 optimiser state, 2 gradients too, 3 weights too.
    zero_stage: int = 2
    # Keep the optimiser's state, and take its steps, on the CPU.
    offload: bool = False
    # Recompute each layer in the backward pass. None: yes on a GPU, no on a CPU.
    gradient_checkpointing: bool | None = None

    def check(self, key: str) -> None:
        _require_each(self, key, ["micro_batch_tokens"], lambda x: x >= 1, "at least 1")
        require_choice(f"{key}.zero_stage", self.zero_stage, (1, 2, 3))


@dataclass(kw_only=True)
class ValueConfig:
    # Take advantages from a value model, which is trained before the policy in each epoch.
    enabled: bool = False
    # The hub id or folder that it starts from. None takes the policy's starting model.
    path: str | None = None


@dataclass(kw_only=True)
class TrainerConfig:
    """The defaults are TraceRL's."""

    # tracerl or grpo.
    name: str = "tracerl"
    # What is learnt from: `rl` rewards, `sft` solutions, `dpo` pairs, or `rlhf` a reward model fitted to pairs.
    method: str = "rl"
    # An epoch's responses are used once, split over this many optimiser steps, whatever the rank count.
    steps_per_epoch: int = 1

    # AdamW, at a constant rate.
    lr: float = 1e-6
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    # The gradient is scaled down to this norm; 0 leaves it alone.
    max_grad_norm: float = 1.0

    # What divides reward minus group mean: population_std, sample_std (plus 1e-4) or none.
    advantage_scale: str = "population_std"
    # Groups whose rewards are all equal teach nothing. If kept, they still count in the loss's denominator.
    drop_constant_groups: bool = True
    # Only groups whose share of correct responses lies in this range are trained on.
    min_group_accuracy: float = 0.0
    max_group_accuracy: float = 1.0

    # The probability ratio is clipped to [1 - clip, 1 + clip_high]; None takes `clip`.
    clip: float = 0.2
    clip_high: float | None = None
    # Weight of the KL penalty towards the policy at the epoch's start. There is no reference model.
    kl_coef: float = 0.01
    # How token losses are averaged: over TraceRL's `rows`, over `sequences`, or over `tokens`.
    average_over: str = "rows"

    # A diffusion model's decoding steps are replayed this many at a time. Above 1 is cheaper, but inexact.
    shrink: int = 1
    # A diffusion model trains on at most this many pad (end-of-text) tokens of a response; None on all.
    post_num: int | None = None

    value: ValueConfig = field(default_factory=ValueConfig)
    preferences: PreferenceConfig = field(default_factory=PreferenceConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)

    def check(self, key: str = "trainer") -> None:
        require_choice(f"{key}.name", self.name, ("tracerl", "grpo"))
        require_choice(
            f"{key}.advantage_scale", self.advantage_scale, ("population_std", "sample_std", "none")
        )
        require_choice(f"{key}.average_over", self.average_over, ("rows", "sequences", "tokens"))
        _require_each(self, key, ["steps_per_epoch", "shrink"], lambda x: x >= 1, "at least 1")
        _require_each(self, key, ["post_num"], lambda x: x >= 0, "0 or more, or null")
        positive = ["lr", "adam_epsilon", "clip", "clip_high"]
        _require_each(self, key, positive, lambda x: 0 < x < math.inf, "a finite number above 0")
        optional = ["weight_decay", "max_grad_norm", "kl_coef"]
        _require_each(self, key, optional, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
        _require_each(self, key, ["adam_beta1", "adam_beta2"], lambda x: 0 <= x < 1, "at least 0 and below 1")
        low, high = self.min_group_accuracy, self.max_group_accuracy
        require(0 <= low <= 1, f"{key}.min_group_accuracy", low, "between 0 and 1")
        require(low <= high <= 1, f"{key}.max_group_accuracy", high, "between min_group_accuracy and 1")
        self.preferences.check(f"{key}.preferences")
        self.lora.check(f"{key}.lora")
        self.memory.check(f"{key}.memory")

    def check_family(self, family: str) -> None:
        if self.name == "tracerl" and family == "autoregressive":
            raise RlxError(
                "trainer=tracerl replays a diffusion model's decoding steps, "
                "and this model is autoregressive. Use trainer=grpo."
            )
        if family == "autoregressive":
            require(self.shrink == 1, "trainer.shrink", self.shrink, "1 for an autoregressive model")
            require(
                self.post_num is None, "trainer.post_num", self.post_num, "null for an autoregressive model"
            )


@dataclass(kw_only=True)
class WarmStartConfig:
    """Supervised training on the tasks' solutions, before the first epoch."""

    # The most optimiser steps to take; 0 means no warm start.
    steps: int = 0
    # Examples in one step, over all ranks.
    batch_size: int = 32
    lr: float = 1e-5
    # Stop once greedy decoding reproduces this share of the probe's solutions. None takes every step.
    target_accuracy: float | None = None
    # Steps between probes.
    probe_every: int = 10
    # Training examples in the probe.
    probe_size: int = 128

    def check(self, key: str = "warm_start") -> None:
        _require_each(self, key, ["steps"], lambda x: x >= 0, "0 or more")
        _require_each(self, key, ["batch_size", "probe_every", "probe_size"], lambda x: x >= 1, "at least 1")
        _require_each(self, key, ["lr"], lambda x: 0 < x < math.inf, "a finite number above 0")
        _require_each(self, key, ["target_accuracy"], lambda x: 0 < x <= 1, "above 0 and at most 1")
