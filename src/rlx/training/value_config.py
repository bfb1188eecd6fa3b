"""Settings of the value model. docs/value-model.md has the formulas."""

import math
from dataclasses import dataclass

from rlx.errors import require, require_at_least, require_each


@dataclass(kw_only=True)
class ValueConfig:
    # Take advantages from a value model, which is trained before the policy in each epoch.
    enabled: bool = False
    # The hub id or folder that it starts from. None takes the policy's starting model.
    path: str | None = None
    # Its learning rate. The optimiser's other settings are the policy's.
    lr: float = 5e-6
    # Its optimiser steps in an epoch; None takes the policy's number.
    steps_per_epoch: int | None = None
    # It is trained in epoch 1, and then at this interval. It gives advantages in every epoch.
    train_every: int = 1
    # The discount from one decoding step to the next.
    gamma: float = 1.0
    # 1 takes advantages from the rewards to come, and 0 from the next step's value.
    lam: float = 1.0
    # A value gains nothing by moving further than this in one epoch.
    clip: float = 0.2

    def check(self, key: str) -> None:
        require_at_least(1, self, key, "steps_per_epoch", "train_every")
        require_each(self, key, ["lr", "clip"], lambda x: 0 < x < math.inf, "a finite number above 0")
        require_each(self, key, ["gamma", "lam"], lambda x: 0 <= x <= 1, "between 0 and 1")
        expected = f"null without a value model: set {key}.enabled=true"
        require(self.enabled or self.path is None, f"{key}.path", self.path, expected)
