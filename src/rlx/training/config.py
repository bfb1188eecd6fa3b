"""Settings of training. docs/algorithms.md has the formulas."""

import math
from dataclasses import dataclass, field, replace

from rlx.errors import RlxError, require, require_choice, require_each
from rlx.models.config import LoraConfig
from rlx.sampling.decoding import Decoding
from rlx.training.preferences.config import PreferenceConfig
from rlx.training.value.config import ValueConfig

_CHOICES = {
    "method": ("rl", "sft", "dpo", "rlhf"),
    "baseline": ("mean", "none", "leave_one_out", "max"),
    "advantage_scale": ("population_std", "sample_std", "batch_std", "none"),
    "ratio": ("token", "sequence"),
    "average_over": ("rows", "sequences", "tokens", "max_tokens", "nodes"),
    "reference_kl_in": ("loss", "weighted_loss", "returns"),
    "lag_cap_mode": ("mask", "clamp"),
    "masking": ("trace", "random", "coupled"),
}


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
        require_each(self, key, ["micro_batch_tokens"], lambda x: x >= 1, "at least 1")
        require_choice(f"{key}.zero_stage", self.zero_stage, (1, 2, 3))


@dataclass(kw_only=True)
class TrainerConfig:
    """The defaults are TraceRL's."""

    # A label for the run's name. The other settings say what is done.
    name: str = "tracerl"
    # What is learnt from: `rl` rewards, `sft` solutions, `dpo` pairs, or `rlhf` a reward model of pairs.
    method: str = "rl"
    # Unless the agents are listed, train a team of two copies of the model.
    team: bool = False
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

    # The weight of the next turn's mean return in this turn's.
    discount: float = 1.0
    # What is subtracted from a response's return: its group's mean, none, leave_one_out or max.
    baseline: str = "mean"
    # What then divides it: the group's population_std or sample_std, the epoch's batch_std, or none.
    advantage_scale: str = "population_std"
    # Leave out groups whose returns are all equal. If kept, they count in the loss's denominator.
    drop_constant_groups: bool = True
    # Only groups whose share of correct responses lies in this range are trained on.
    min_group_accuracy: float = 0.0
    max_group_accuracy: float = 1.0

    # The probability ratio is each `token`'s own, or its `sequence`'s geometric mean.
    ratio: str = "token"
    # The ratio is clipped to [1 - clip, 1 + clip_high]. None does not clip.
    clip: float | None = 0.2
    # None takes `clip`.
    clip_high: float | None = None
    # How token losses are averaged: over TraceRL's rows, sequences, tokens, max_tokens or nodes.
    average_over: str = "rows"
    # Weight of the KL penalty towards the policy at the epoch's start.
    kl_coef: float = 0.01
    # Weight of the KL penalty towards the frozen epoch 0. Above 0, that model is loaded too.
    reference_kl_coef: float = 0.0
    # Where that penalty goes: in the `loss`, in the loss times the ratio (`weighted_loss`), or the `returns`.
    reference_kl_in: str = "loss"

    # The largest importance weight of a token that older weights drew. None sets no limit.
    lag_cap: float | None = 5.0
    # What happens to a token above it: `mask` drops it, and `clamp` gives it the cap.
    lag_cap_mode: str = "mask"
    # Stop if sampler and trainer should agree, but differ by more nats a token than this. None never stops.
    max_logprob_gap: float | None = 0.5

    # What a diffusion model's rows hide: its decoding `trace`, `random` tokens, or `coupled` random halves.
    masking: str = "trace"
    # A trace's decoding steps are replayed this many at a time. Above 1 is cheaper, but inexact.
    shrink: int = 1
    # Random masks hide tokens at a rate drawn from this range.
    lower_p: float = 0.1
    upper_p: float = 0.9
    # Random masks of each response under full attention. Block diffusion takes one.
    mask_times_per_sample: int = 35
    # A diffusion model trains on at most this many pad (end-of-text) tokens of a response; None on all.
    post_num: int | None = None

    value: ValueConfig = field(default_factory=ValueConfig)
    preferences: PreferenceConfig = field(default_factory=PreferenceConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)

    def check(self, key: str = "trainer") -> None:
        require(self.name.strip(), f"{key}.name", self.name, "a name")
        for name, choices in _CHOICES.items():
            require_choice(f"{key}.{name}", getattr(self, name), choices)
        counts = ["steps_per_epoch", "shrink", "mask_times_per_sample"]
        require_each(self, key, counts, lambda x: x >= 1, "at least 1")
        require_each(self, key, ["post_num"], lambda x: x >= 0, "0 or more, or null")
        positive = ["lr", "adam_epsilon", "clip", "clip_high", "max_logprob_gap"]
        require_each(self, key, positive, lambda x: 0 < x < math.inf, "a finite number above 0")
        optional = ["weight_decay", "max_grad_norm", "kl_coef", "reference_kl_coef"]
        require_each(self, key, optional, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
        require_each(self, key, ["lag_cap"], lambda x: 1 < x < math.inf, "a finite number above 1, or null")
        require_each(self, key, ["adam_beta1", "adam_beta2"], lambda x: 0 <= x < 1, "at least 0 and below 1")
        shares = ["discount", "min_group_accuracy", "lower_p"]
        require_each(self, key, shares, lambda x: 0 <= x <= 1, "between 0 and 1")
        for low, high in (("min_group_accuracy", "max_group_accuracy"), ("lower_p", "upper_p")):
            value = getattr(self, high)
            require(getattr(self, low) <= value <= 1, f"{key}.{high}", value, f"between {low} and 1")
        require(self.upper_p > 0, f"{key}.upper_p", self.upper_p, "above 0, or nothing is ever masked")
        self._check_combination(key)
        self.value.check(f"{key}.value")
        self.preferences.check(f"{key}.preferences")
        self.lora.check(f"{key}.lora")
        self.memory.check(f"{key}.memory")

    def _check_combination(self, key: str) -> None:
        if self.clip is None:
            require(self.clip_high is None, f"{key}.clip_high", self.clip_high, f"null while {key}.clip is")
        if self.value.enabled:
            expected = "trace with a value model, which values decoding steps"
            require(self.masking == "trace", f"{key}.masking", self.masking, expected)
        if self.penalises_returns:
            expected = "loss or weighted_loss with random masks, which give no response's probability"
            require(self.masking == "trace", f"{key}.reference_kl_in", self.reference_kl_in, expected)
        if not self.reinforces:
            for name, used in (
                ("value.enabled", self.value.enabled),
                ("reference_kl_coef", self.reference_kl_coef),
            ):
                require(not used, f"{key}.{name}", used, f"off, because {key}.method is {self.method}")

    def check_family(self, family: str) -> None:
        if family != "autoregressive":
            return
        if self.reinforces and (self.average_over == "rows" or self.masking != "trace"):
            raise RlxError(
                f"trainer={self.name} trains on a diffusion model's masked rows (trainer.masking="
                f"{self.masking}, trainer.average_over={self.average_over}), and this model is "
                "autoregressive. Use trainer=grpo, or trainer=ppo for a value model."
            )

    def check_without_diffusion(self) -> None:
        """Beside a diffusion model, an autoregressive agent ignores these settings."""
        require(self.shrink == 1, "trainer.shrink", self.shrink, "1 for an autoregressive model")
        require(self.post_num is None, "trainer.post_num", self.post_num, "null for an autoregressive model")

    def check_tree(self, agents: int, turns: int) -> None:
        """Every `rl` trainer takes any number of agents and turns."""
        if turns > 1 and self.method in ("dpo", "rlhf"):
            raise RlxError(
                f"trainer={self.name} compares single responses, and cannot train on {turns} turns. "
                f"Use one turn, or trainer={'magrpo' if agents > 1 else 'grpo'}."
            )

    def check_process_rewards(self, turns: int) -> None:
        if not (self.method == "rl" and self.value.enabled):
            raise RlxError(
                "Process rewards need a value model to carry them to earlier tokens. "
                "Use trainer=tracerl_value, or trainer=ppo for an autoregressive model."
            )
        if turns > 1 or self.penalises_returns:
            raise RlxError(
                "Process rewards take the place of a response's return, so later turns and a KL penalty in "
                "the returns would count for nothing. Use one turn, and trainer.reference_kl_in=loss."
            )

    @property
    def reinforces(self) -> bool:
        """Whether the policy is trained by policy gradient."""
        return self.method in ("rl", "rlhf")

    @property
    def needs_reference(self) -> bool:
        """Whether the policy gradient needs the frozen epoch 0."""
        return self.reference_kl_coef > 0

    @property
    def penalises_returns(self) -> bool:
        return self.needs_reference and self.reference_kl_in == "returns"

    def replays_exactly(self, family: str, decoding: Decoding) -> bool:
        """Whether the sampler kept the log-probability of every trained token, as its row scores it.

        If not, training on stale responses needs the weights that drew them.
        """
        # The sampler keeps no log-probabilities for the pads after a stop token.
        scores_tail = family == "full_attention" and self.post_num != 0
        return self.replays_steps and self.gap_is_rounding(family, decoding) and not scores_tail

    @property
    def replays_steps(self) -> bool:
        """Whether the rows are the sampler's steps, one by one."""
        return self.masking == "trace" and self.shrink == 1

    def gap_is_rounding(self, family: str, decoding: Decoding) -> bool:
        """Whether `logprob_gap` should be close to 0 when nothing lags."""
        return not (family == "full_attention" and decoding.use_cache)

    def for_value(self) -> "TrainerConfig":
        """The settings of the value model's trainer."""
        return replace(self, lr=self.value.lr)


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
        require_each(self, key, ["steps"], lambda x: x >= 0, "0 or more")
        require_each(self, key, ["batch_size", "probe_every", "probe_size"], lambda x: x >= 1, "at least 1")
        require_each(self, key, ["lr"], lambda x: 0 < x < math.inf, "a finite number above 0")
        require_each(self, key, ["target_accuracy"], lambda x: 0 < x <= 1, "above 0 and at most 1")
