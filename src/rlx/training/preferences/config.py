"""Settings of preference training."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class RewardModelConfig:
    # The hub id or folder that it starts from. None takes the last agent's starting model.
    path: str | None = None


@dataclass(kw_only=True)
class PreferenceConfig:
    # Where pairs come from: `rewards` of sampled candidates, or the `dataset`'s chosen and rejected columns.
    source: str = "rewards"
    # Candidates that are sampled for each task.
    candidates: int = 80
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
    reward_model: RewardModelConfig = field(default_factory=RewardModelConfig)

    def check(self, key: str) -> None:
        pass

    def replayed(self, collections: int) -> int:
        """How many of the latest collections an epoch may draw from."""
        return min(collections, {"current": 1, "nearest_k": self.replay_k}.get(self.replay, collections))
