"""How completions are drawn."""

import math
from dataclasses import dataclass

from rlx.errors import require, require_choice

STRATEGIES = ("low_confidence_static", "low_confidence_dynamic", "sequential", "entropy_bounded")


@dataclass(kw_only=True)
class Decoding:
    # A block-diffusion model runs on to the end of the block that holds this token.
    max_new_tokens: int = 256
    # 0 takes the likeliest token, and reports its probability at temperature 1.
    temperature: float = 1.0
    # Draw among this many tokens; 0 keeps all.
    top_k: int = 0
    # Draw among the likeliest tokens that together reach this probability.
    top_p: float = 1.0
    # None takes the checkpoint's own; an empty list never stops early.
    stop_ids: list[int] | None = None
    # Used where `generate` is given no seeds.
    seed: int = 0

    # The rest concerns diffusion models only. Blocks count from the first prompt token.
    block_size: int = 4
    # A step's quota of tokens is block_size / steps_per_block, with the remainder going to the first steps.
    steps_per_block: int = 4
    # Which candidates a step commits: one of STRATEGIES.
    strategy: str = "low_confidence_dynamic"
    # low_confidence_dynamic commits every candidate whose confidence is above this.
    threshold: float = 0.9
    # entropy_bounded commits candidates while their entropies, in nats, sum to less than this.
    entropy_bound: float = 0.35

    def check(self, key: str = "decoding") -> None:
        for name in ("max_new_tokens", "block_size", "steps_per_block"):
            require(getattr(self, name) >= 1, f"{key}.{name}", getattr(self, name), "at least 1")
        for name in ("temperature", "top_k", "entropy_bound"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"{key}.{name}", value, "a finite number, 0 or more")
        require(0 < self.top_p <= 1, f"{key}.top_p", self.top_p, "above 0 and at most 1")
        require(0 <= self.threshold <= 1, f"{key}.threshold", self.threshold, "between 0 and 1")
        require_choice(f"{key}.strategy", self.strategy, STRATEGIES)
        are_ids = all(isinstance(token, int) and token >= 0 for token in self.stop_ids or [])
        require(are_ids, f"{key}.stop_ids", self.stop_ids, "a list of token ids")
