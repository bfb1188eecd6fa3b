"""Settings of the value model. docs/value-model.md has the formulas."""

import math
from dataclasses import dataclass

from rlx.errors import require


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
        for name in ("steps_per_epoch", "train_every"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"{key}.{name}", value, "at least 1")
        for name in ("lr", "clip"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"{key}.{name}", value, "a finite number above 0")
        for name in ("gamma", "lam"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"{key}.{name}", value, "between 0 and 1")
        expected = f"null without a value model: set {key}.enabled=true"
        require(self.enabled or self.path is None, f"{key}.path", self.path, expected)
