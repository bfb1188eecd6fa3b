"""Settings of training. docs/algorithms.md has the formulas."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from rlx.errors import RlxError, require, require_choice, require_each
from rlx.models.config import LoraConfig
from rlx.models.family import Family
from rlx.plugins import is_reference, require_plugin
from rlx.sampling.decoding import Decoding
from rlx.training.preference_config import PreferenceConfig
from rlx.training.value_config import ValueConfig

_CHOICES = {
    "method": ("rl", "sft", "dpo", "rlhf"),
    "baseline": ("mean", "none", "leave_one_out", "max"),
    "advantage_scale": ("population_std", "sample_std", "batch_std", "none"),
    "ratio": ("token", "sequence"),
    "old_logprobs": ("trainer", "sampler"),
    "average_over": ("rows", "sequences", "tokens", "max_tokens", "nodes", "group_tokens", "groups"),
    "schedule": ("constant", "linear", "cosine", "epoch_cosine"),
    "reference_kl_in": ("loss", "weighted_loss", "returns"),
    "lag_cap_mode": ("mask", "clamp"),
}
# The settings that also take a user's function, and their built-in names.
PLUG_INS = {
    "advantage": ("group_relative", "wd1", "spg"),
    "masking": (
        *("trace", "random", "coupled"),
        *("diffu_grpo", "spg", "espo", "gdpo", "ebpo", "agrpo", "justgrpo", "vrpo"),
    ),
    "loss": ("clipped", "wd1", "spg", "espo", "gdpo", "ebpo", "cispo", "distill"),
}
# The built-ins that are no one paper's objective. They have settings of their own in place of options.
BASIC = ("group_relative", "trace", "random", "coupled", "clipped")
# The losses whose ratio is a whole response's.
_ON_ELBO = ("espo", "gdpo", "ebpo")
# The losses that follow `clip`, `clip_high` and `reference_kl_coef`.
_CLIPPING = ("clipped", *_ON_ELBO)


def sampler_logprobs_need(what: str) -> RlxError:
    return RlxError(
        f"trainer.old_logprobs=sampler needs {what}. Otherwise, set trainer.old_logprobs=trainer."
    )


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
class TeacherConfig:
    # The hub id or folder of a frozen model that scores the policy's views, for trainer=distill or your own
    # loss. It has the policy's family and tokenizer.
    path: str | None = None


@dataclass(kw_only=True)
class TrainerConfig:
    """The defaults are TraceRL's."""

    # A label for the run's name. The other settings say what is done.
    name: str = "tracerl"
    # What is learnt from: `rl` rewards, `sft` solutions, `dpo` pairs, or `rlhf` a reward model of pairs.
    method: str = "rl"
    # Unless the agents are listed, train a team of two copies of the model.
    team: bool = False
    # A pass over an epoch's responses is split into this many optimiser steps, whatever the rank count.
    steps_per_epoch: int = 1
    # Passes over an epoch's responses. Each draws its own views.
    passes: int = 1

    # AdamW's rate, at its highest.
    lr: float = 1e-6
    # After the warm-up it stays `constant`, falls by a `linear` or `cosine` curve over `decay_epochs`, or
    # falls within every epoch, as in dLLM-RL (`epoch_cosine`).
    schedule: str = "constant"
    # The rate rises in equal parts, and reaches `lr` in this epoch.
    warmup_epochs: int = 0
    decay_epochs: int | None = None
    # The share of `lr` that it falls to.
    min_lr_ratio: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    # The gradient is scaled down to this norm; 0 leaves it alone.
    max_grad_norm: float = 1.0

    # The weight of the next turn's mean return in this turn's.
    discount: float = 1.0
    # How a group's returns become advantages: `group_relative` by the next two settings, `wd1`, `spg`, or
    # FILE.py:NAME.
    advantage: str = "group_relative"
    # Keyword arguments of that function.
    advantage_options: dict[str, Any] = field(default_factory=dict)
    # What is subtracted from a response's return: its group's mean, none, leave_one_out or max.
    baseline: str = "mean"
    # What then divides it: the group's population_std or sample_std, the epoch's batch_std, or none.
    advantage_scale: str = "population_std"
    # Leave out groups whose returns are all equal. If kept, they count in the loss's denominator.
    drop_constant_groups: bool = True
    # Only groups whose share of correct responses lies in this range are trained on.
    min_group_accuracy: float = 0.0
    max_group_accuracy: float = 1.0

    # Each token's loss: PPO's `clipped` objective with the KL penalties below, a published one such as
    # `espo`, or FILE.py:NAME.
    loss: str = "clipped"
    # Keyword arguments of that function.
    loss_options: dict[str, Any] = field(default_factory=dict)
    # The probability ratio is each `token`'s own, or its `sequence`'s geometric mean.
    ratio: str = "token"
    # Who gives the ratio's denominator: the `trainer`, by one more forward pass, or the `sampler`'s record.
    old_logprobs: str = "trainer"
    # The ratio is clipped to [1 - clip, 1 + clip_high]. None does not clip.
    clip: float | None = 0.2
    # None takes `clip`.
    clip_high: float | None = None
    # What token losses are averaged over: rows, sequences, tokens, max_tokens, nodes, group_tokens or groups.
    average_over: str = "rows"
    # Weight of the KL penalty towards the policy at the epoch's start.
    kl_coef: float = 0.01
    # Weight of the KL penalty towards the frozen epoch 0. Above 0, that model is loaded too.
    reference_kl_coef: float = 0.0
    # Where that penalty goes: in the `loss`, in the loss times the ratio (`weighted_loss`), or the `returns`.
    reference_kl_in: str = "loss"
    # Weight of a bonus for the policy's mean entropy at the scored tokens.
    entropy_coef: float = 0.0
    # Take log-probabilities at the sampling temperature. If not, they are taken at 1.
    tempered: bool = True

    # The largest importance weight of a token that older weights drew. None sets no limit.
    lag_cap: float | None = 5.0
    # What happens to a token above it: `mask` drops it, and `clamp` gives it the cap.
    lag_cap_mode: str = "mask"
    # Stop if sampler and trainer should agree, but differ by more nats a token than this. None never stops.
    max_logprob_gap: float | None = 0.5

    # A diffusion model's views: its decoding `trace`, `random` masks, `coupled` ones, a published masking
    # such as `espo`, or FILE.py:NAME.
    masking: str = "trace"
    # Keyword arguments of that function.
    masking_options: dict[str, Any] = field(default_factory=dict)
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
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    preferences: PreferenceConfig = field(default_factory=PreferenceConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)

    def check(self, key: str = "trainer") -> None:
        require(self.name.strip(), f"{key}.name", self.name, "a name")
        for name, choices in _CHOICES.items():
            require_choice(f"{key}.{name}", getattr(self, name), choices)
        for name, built_ins in PLUG_INS.items():
            require_plugin(f"{key}.{name}", getattr(self, name), built_ins)
            options = getattr(self, f"{name}_options")
            expected = f"empty for the built-in {getattr(self, name)}, which follows other {key}.* settings"
            fixed = BASIC + _CLIPPING if name == "loss" else BASIC
            usable = not options or getattr(self, name) not in fixed
            require(usable, f"{key}.{name}_options", options, expected)
        counts = ["steps_per_epoch", "passes", "decay_epochs", "shrink", "mask_times_per_sample"]
        require_each(self, key, counts, lambda x: x >= 1, "at least 1")
        require_each(self, key, ["post_num"], lambda x: x >= 0, "0 or more, or null")
        require_each(self, key, ["warmup_epochs"], lambda x: x >= 0, "0 or more")
        # ESPO was published with a clip of 0.
        positive = [
            "lr",
            "adam_epsilon",
            *["clip"] * (self.loss == "clipped"),
            "clip_high",
            "max_logprob_gap",
        ]
        require_each(self, key, positive, lambda x: 0 < x < math.inf, "a finite number above 0")
        optional = ["weight_decay", "max_grad_norm", "clip", "kl_coef", "reference_kl_coef", "entropy_coef"]
        require_each(self, key, optional, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
        require_each(self, key, ["lag_cap"], lambda x: 1 < x < math.inf, "a finite number above 1, or null")
        require_each(self, key, ["adam_beta1", "adam_beta2"], lambda x: 0 <= x < 1, "at least 0 and below 1")
        shares = ["discount", "min_group_accuracy", "lower_p", "min_lr_ratio"]
        require_each(self, key, shares, lambda x: 0 <= x <= 1, "between 0 and 1")
        for low, high in (("min_group_accuracy", "max_group_accuracy"), ("lower_p", "upper_p")):
            value = getattr(self, high)
            require(getattr(self, low) <= value <= 1, f"{key}.{high}", value, f"between {low} and 1")
        require(self.upper_p > 0, f"{key}.upper_p", self.upper_p, "above 0, or nothing is ever masked")
        self._check_combination(key)
        require(self.teacher.path != "", f"{key}.teacher.path", "", "a hub id, a folder or null")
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
            expected = "loss or weighted_loss with other masks than the trace, which give no probability"
            require(self.masking == "trace", f"{key}.reference_kl_in", self.reference_kl_in, expected)
        if self.schedule in ("linear", "cosine"):
            expected = f"the epochs that the {self.schedule} decay takes. It never follows from `epochs`"
            require(self.decay_epochs, f"{key}.decay_epochs", self.decay_epochs, expected)
        if self.needs_reference and not is_reference(self.loss):
            expected = f"0 for {key}.loss={self.loss}, which has no KL term"
            require(self.loss in _CLIPPING, f"{key}.reference_kl_coef", self.reference_kl_coef, expected)
            fits = self.loss == "clipped" or self.reference_kl_in == "loss"
            require(fits, f"{key}.reference_kl_in", self.reference_kl_in, f"loss for {key}.loss={self.loss}")
        if not self.reinforces:
            usable = (*BASIC, "vrpo") if self.method == "dpo" else BASIC
            for name, used in (
                ("value.enabled", self.value.enabled),
                ("reference_kl_coef", self.reference_kl_coef),
                ("entropy_coef", self.entropy_coef),
                ("teacher.path", self.teacher.path),
                *((name, getattr(self, name)) for name in PLUG_INS if getattr(self, name) not in usable),
            ):
                require(not used, f"{key}.{name}", used, f"off, because {key}.method is {self.method}")

    def check_family(self, family: Family) -> None:
        if self.reinforces and self.average_over == "rows" and not family.is_diffusion:
            raise RlxError(
                f"trainer={self.name} trains on a diffusion model's masked rows (trainer.average_over=rows), "
                "and this model is autoregressive. Use trainer=grpo, or trainer=ppo for a value model."
            )
        if self.masking == "ebpo" and family.has_canvas:
            raise RlxError(
                f"trainer={self.name} scores every block in one pass, which only a block-diffusion model can "
                "do. For a full-attention model, use trainer=espo or trainer=gdpo."
            )

    def check_decoding(self, family: Family, decoding: Decoding, key: str = "decoding") -> None:
        in_order = decoding.strategy == "sequential" and decoding.steps_per_block >= decoding.block_size
        if self.masking == "justgrpo" and family.is_diffusion and not (decoding.block_size == 1 or in_order):
            remedy = f"{key}.block_size=1 {key}.steps_per_block=1"
            if not family.has_canvas:
                remedy = f"{key}.strategy=sequential {key}.steps_per_block={decoding.block_size}"
            raise RlxError(
                f"trainer={self.name} scores tokens one by one from left to right, and is exact only if they "
                f"were drawn so. Set {remedy}."
            )

    def check_old_logprobs(self, family: Family, decoding: Decoding, stale: bool) -> None:
        """The sampler's may stand in for the trainer's only where the two differ by rounding alone."""
        if not self.reuses_sampler_logprobs:
            return
        for unmet, need in (
            (not self.reinforces, f"a policy gradient, and trainer.method is {self.method}"),
            (stale, "rollout.staleness=0, since older weights give other probabilities"),
            (
                self.ratio == "sequence" or self.loss in _ON_ELBO,
                "a ratio for each token, since rounding alone can cross a sequence ratio's narrow clip",
            ),
            (
                not self.replays_steps,
                "views that replay the sampler's steps exactly: trainer.masking=trace, trainer.shrink=1 "
                "and trainer.tempered=true",
            ),
            (
                not family.samples_exactly(decoding),
                "decoding.use_cache=false, since that cache changes the sampler's probabilities",
            ),
            (
                not self.replays_exactly(family, decoding),
                "trainer.post_num=0, since the sampler keeps no probabilities after the stop token",
            ),
            (
                self.penalises_returns,
                "trainer.reference_kl_in=loss, since a penalty in the returns takes that pass anyway",
            ),
        ):
            if unmet:
                raise sampler_logprobs_need(need)

    def check_without_diffusion(self) -> None:
        """Beside a diffusion model, an autoregressive agent ignores these settings."""
        if self.masking not in BASIC and not is_reference(self.masking):
            raise RlxError(
                f"trainer={self.name} estimates a diffusion model's likelihood from masked views "
                f"(trainer.masking={self.masking}), and this model is autoregressive, so its likelihood is "
                f"exact. Use trainer={'grpo' if self.reinforces else 'dpo'}."
            )
        expected = "trace for an autoregressive model, which masks nothing. Use trainer=grpo as it is"
        require(self.masking == "trace" or not self.reinforces, "trainer.masking", self.masking, expected)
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
    def keeps_reference(self) -> bool:
        """Whether it may. A user's loss can ask for it, in a file that planning does not read."""
        return self.needs_reference or is_reference(self.loss)

    @property
    def has_teacher(self) -> bool:
        return self.loss == "distill" or self.teacher.path is not None

    @property
    def has_idle_kl(self) -> bool:
        """Whether the KL penalty towards the epoch's start is set, although the policy never leaves it."""
        return bool(self.kl_coef) and self.steps_per_epoch * self.passes == 1 and self.loss == "clipped"

    @property
    def reuses_sampler_logprobs(self) -> bool:
        return self.old_logprobs == "sampler"

    @property
    def penalises_returns(self) -> bool:
        return self.needs_reference and self.reference_kl_in == "returns"

    def replays_exactly(self, family: Family, decoding: Decoding) -> bool:
        """Whether the sampler kept the log-probability of every trained token, as its row scores it.

        If not, training on stale responses needs the weights that drew them.
        """
        # The sampler keeps no log-probabilities for the pads after a stop token.
        scores_tail = family.has_canvas and self.post_num != 0
        return self.replays_steps and family.samples_exactly(decoding) and not scores_tail

    @property
    def replays_steps(self) -> bool:
        """Whether the rows are the sampler's steps, one by one."""
        return self.masking == "trace" and self.shrink == 1 and self.tempered

    def scoring(self, decoding: Decoding) -> Decoding:
        """With the temperature at which training takes log-probabilities."""
        return decoding if self.tempered else replace(decoding, temperature=1.0)

    def for_family(self, family: Family) -> "TrainerConfig":
        """Without the settings that an autoregressive agent ignores."""
        if family.is_diffusion:
            return self
        return replace(self, masking="trace", masking_options={}, shrink=1, post_num=None)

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
