"""How completions are drawn."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlx.errors import require, require_choice
from rlx.plugins import require_plugin

CANVAS_STRATEGIES = ("low_confidence_static", "low_confidence_dynamic")
STRATEGIES = (*CANVAS_STRATEGIES, "sequential", "entropy_bounded")
TARGETS = ("confidence", "margin_confidence", "neg_entropy", "random")

if TYPE_CHECKING:
    StrategySetting = str | Callable[..., Iterable[int]]
else:
    # Settings are text. Only a Python program can give the function itself.
    StrategySetting = str


@dataclass(kw_only=True)
class Decoding:
    # A diffusion model runs on to the end of the block that holds this token.
    max_new_tokens: int = 256
    # 0 takes the likeliest token, and reports its probability at temperature 1.
    temperature: float = 1.0
    # Draw among this many tokens; 0 keeps all.
    top_k: int = 0
    # Draw among the likeliest tokens that together reach this probability.
    top_p: float = 1.0
    # None takes the checkpoint's own; an empty list never stops early.
    stop_ids: list[int] | None = None
    # Where stop_ids is null, a diffusion model also stops at the tokens in its generation_config.json.
    stop_at_end_of_turn: bool = False
    # Texts that also end a reply, such as ['</code>']. The token that completes one stays in the reply.
    stop: list[str] = field(default_factory=list)
    # Used where `generate` is given no seeds.
    seed: int = 0

    # The rest concerns diffusion models only. Blocks count from the first prompt token,
    # or under full attention from the first response token.
    block_size: int = 4
    # A step's quota of tokens is block_size / steps_per_block, with the remainder going to the first steps.
    steps_per_block: int = 4
    # Which candidates a step commits: low_confidence_static, low_confidence_dynamic, sequential,
    # entropy_bounded, or your own function of an rlx.Block, as FILE.py:NAME or package.module:NAME.
    strategy: StrategySetting = "low_confidence_dynamic"
    # Keyword arguments for your own function, given as +decoding.strategy_options.NAME=VALUE.
    strategy_options: dict[str, Any] = field(default_factory=dict)
    # low_confidence_dynamic commits every candidate whose confidence is above this.
    threshold: float = 0.9
    # entropy_bounded commits candidates while their entropies, in nats, sum to less than this.
    entropy_bound: float = 0.35

    # The rest concerns full-attention models only. Reuse the keys and values before a block after its first
    # step, which is faster and approximate.
    use_cache: bool = False
    # Positions after the block that a cached step sees; None sees all.
    horizon: int | None = None
    # What ranks the candidates: confidence, margin_confidence, neg_entropy or random.
    target: str = "confidence"
    # A pad candidate's score is made this many times worse.
    pad_target_penalty: float = 1.0
    # Above 0, low_confidence_static draws its positions from softmax(score / alg_temp).
    alg_temp: float = 0.0

    @property
    def has_own_strategy(self) -> bool:
        return self.strategy not in STRATEGIES

    def quota(self, step: int) -> int:
        """How many tokens a block's `step`, counted from 0, commits when all steps share them evenly."""
        share, remainder = divmod(self.block_size, self.steps_per_block)
        return share + (step < remainder)

    def check(self, key: str = "decoding") -> None:
        for name in ("max_new_tokens", "block_size", "steps_per_block"):
            require(getattr(self, name) >= 1, f"{key}.{name}", getattr(self, name), "at least 1")
        for name in ("temperature", "top_k", "entropy_bound", "alg_temp"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"{key}.{name}", value, "a finite number, 0 or more")
        require(0 < self.top_p <= 1, f"{key}.top_p", self.top_p, "above 0 and at most 1")
        require_choice(f"{key}.target", self.target, TARGETS)
        lowest = -math.inf if self.target == "neg_entropy" else 0
        require(lowest <= self.threshold <= 1, f"{key}.threshold", self.threshold, f"between {lowest} and 1")
        require(
            self.horizon is None or self.horizon >= 0, f"{key}.horizon", self.horizon, "0 or more, or null"
        )
        penalty = self.pad_target_penalty
        require(0 < penalty < math.inf, f"{key}.pad_target_penalty", penalty, "a finite number above 0")
        if not callable(self.strategy):
            require_plugin(f"{key}.strategy", self.strategy, STRATEGIES)
        are_ids = all(isinstance(token, int) and token >= 0 for token in self.stop_ids or [])
        require(are_ids, f"{key}.stop_ids", self.stop_ids, "a list of token ids")
        are_texts = not isinstance(self.stop, str) and all(
            isinstance(text, str) and text for text in self.stop
        )
        require(are_texts, f"{key}.stop", self.stop, "a list of texts, none of them empty")

    def check_canvas(self, has_canvas: bool, key: str = "decoding") -> None:
        """Refuse settings that a model with, or without, full attention cannot follow."""
        if has_canvas:
            fits = self.has_own_strategy or self.strategy in CANVAS_STRATEGIES
            expected = f"{', '.join(CANVAS_STRATEGIES)} or your own function for a full-attention model"
            require(fits, f"{key}.strategy", self.strategy, expected)
            return
        for name in ("target", "pad_target_penalty", "alg_temp"):
            value, default = getattr(self, name), getattr(Decoding, name)
            expected = f"{default}, unless the model has full attention"
            require(value == default, f"{key}.{name}", value, expected)

    def check_family(self, family: str, key: str = "decoding") -> None:
        """`check_canvas`, for programs that give a family's name. rlx itself asks the family."""
        self.check_canvas(str(family) == "full_attention", key)
