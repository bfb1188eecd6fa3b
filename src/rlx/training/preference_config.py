"""Settings of preference training. docs/preferences.md has the formulas."""

import math
from dataclasses import dataclass, field

from rlx.errors import require, require_at_least, require_choice

COMPARATORS = ("none", "current", "history", "model")
SELECTIONS = ("reward_gap", "comparator_reward", "random", "all")
REPLAYS = ("current", "nearest_k", "all_history", "lambda_decay")
_FEW_EPOCHS = 4


@dataclass(kw_only=True)
class RewardModelConfig:
    # The hub id or folder that it starts from. None takes the last agent's starting model.
    path: str | None = None
    # Train only the head.
    freeze_backbone: bool = False
    # AdamW's rate. Its other settings are the policy's.
    lr: float = 1e-5
    # Pairs in one optimiser step, over all ranks.
    batch_size: int = 1
    # How often it goes through the pairs.
    passes: int = 1

    def check(self, key: str) -> None:
        require(self.path != "", f"{key}.path", self.path, "a hub id, a folder or null")
        require(0 < self.lr < math.inf, f"{key}.lr", self.lr, "a finite number above 0")
        require_at_least(1, self, key, "batch_size", "passes")


@dataclass(kw_only=True)
class PreferenceConfig:
    # Where pairs come from: `rewards` of sampled candidates, or the `dataset`'s chosen and rejected columns.
    source: str = "rewards"
    # Tasks in one collection of pairs. None takes rollout.tasks.
    tasks: int | None = None
    # Candidates that are sampled for each task.
    candidates: int = 80
    # Which of a task's pairs are kept: the largest `reward_gap` or `comparator_reward`, `random`, or `all`.
    selection: str = "reward_gap"
    # How many of them. None goes with `all`.
    pairs_per_task: int | None = 16
    # Epochs between collections of pairs. None collects once, before the first epoch.
    every: int | None = None
    # What each candidate is compared with: `none` (each other), or a `current`, `history` or other `model`.
    comparator: str = "none"
    # How many collections back the `history` comparator's weights lie; 1 is the current weights.
    history: int = 1
    # The `model` comparator's hub id or folder: one for all agents, or one for each.
    comparator_paths: list[str] = field(default_factory=list)
    # Which collections are trained on: current, nearest_k, all_history or lambda_decay.
    replay: str = "current"
    # The k of nearest_k.
    replay_k: int = 2
    # Under lambda_decay, a collection weighs this much beside the next newer one.
    replay_lambda: float = 0.8
    # Pairs that are drawn, unless replay is `current`. None: as many as the newest collection with any has.
    replay_size: int | None = None
    # DPO's beta, which scales the margin.
    beta: float = 0.1
    # Whether DPO's margin is taken relative to that of the frozen starting model.
    reference: bool = True
    reward_model: RewardModelConfig = field(default_factory=RewardModelConfig)

    def check(self, key: str) -> None:
        def demand(name: str, holds: object, expected: str) -> None:
            require(holds, f"{key}.{name}", getattr(self, name), expected)

        require_choice(f"{key}.source", self.source, ("rewards", "dataset"))
        require_choice(f"{key}.selection", self.selection, SELECTIONS)
        require_choice(f"{key}.comparator", self.comparator, COMPARATORS)
        require_choice(f"{key}.replay", self.replay, REPLAYS)
        counts = ["tasks", "candidates", "pairs_per_task", "every", "history", "replay_k", "replay_size"]
        require_at_least(1, self, key, *counts)
        demand("beta", 0 < self.beta < math.inf, "a finite number above 0")
        demand("replay_lambda", 0 <= self.replay_lambda <= 1, "between 0 and 1")
        if self.selection == "all":
            demand("pairs_per_task", self.pairs_per_task is None, "null when the selection is all")
        else:
            demand("pairs_per_task", self.pairs_per_task, "a number, unless the selection is all")
        if self.comparator == "none":
            demand("candidates", self.candidates >= 2, "at least 2, unless there is a comparator")
            demand(
                "selection", self.selection != "comparator_reward", "another, unless there is a comparator"
            )
        if self.comparator == "model":
            given = self.comparator_paths and all(self.comparator_paths)
            demand("comparator_paths", given, "a list of hub ids or folders, for the model comparator")
        else:
            demand("comparator_paths", not self.comparator_paths, "empty, unless the comparator is model")
        if self.comparator == "history":
            demand("every", self.every, "a number of epochs, or the history comparator has no history")
        else:
            demand("history", self.history == 1, "1, unless the comparator is history")
        if self.replay == "current":
            demand("replay_size", self.replay_size is None, "null when replay is current, which takes all")
        if self.source == "dataset":
            for name in ("comparator", "tasks", "every", "replay"):
                unset = getattr(self, name) == getattr(PreferenceConfig, name)
                demand(name, unset, "left at its default when the pairs come from the dataset")
        self.reward_model.check(f"{key}.reward_model")

    def reuse_note(self, epochs: int, rollout_tasks: int) -> str | None:
        """For a run that collects pairs, if it leans on one collection for long."""
        if self.every or epochs <= _FEW_EPOCHS:
            return None
        tasks = self.tasks or rollout_tasks
        return (
            f"All {epochs} epochs learn from one collection of pairs, from {tasks} tasks, and may overfit "
            "it. Lower epochs, raise trainer.preferences.tasks, or set trainer.preferences.every."
        )

    def replayed(self, collections: int) -> int:
        """How many of the latest collections an epoch may draw from."""
        return min(collections, {"current": 1, "nearest_k": self.replay_k}.get(self.replay, collections))
