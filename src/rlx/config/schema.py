"""Every setting of a run.

A released default never changes, and a new key's default keeps the old behaviour: a run's identity lists
only what differs from these defaults.
"""

import math
import os
import re
from dataclasses import dataclass, field
from typing import Any

from rlx.config.changes import changed, require_label
from rlx.config.combinations import check_combinations
from rlx.config.launcher import LauncherConfig, Resources
from rlx.config.limits import check_graph_size, check_sizes
from rlx.config.team import Agent, TeamConfig
from rlx.config.tracking import TrackingConfig
from rlx.data.config import DatasetConfig
from rlx.environments.config import EnvironmentConfig
from rlx.errors import require, require_at_least
from rlx.models.config import ModelConfig
from rlx.plugins import is_reference
from rlx.rewards.config import RewardConfig
from rlx.rewards.feedback import FeedbackConfig
from rlx.sampling.decoding import Decoding
from rlx.serving.config import EngineConfig, JudgeConfig
from rlx.training.config import TrainerConfig, WarmStartConfig


@dataclass(kw_only=True)
class RolloutConfig:
    # Tasks in one epoch.
    tasks: int = 8
    # Samples of each task.
    group_size: int = 8
    # Dynamic sampling: a group that the trainer would drop gives its place to another task, up to this often.
    refills: int = 0
    # Size of the sample and grade arrays.
    shards: int = 1
    # How many weight versions the sampler may lag behind.
    staleness: int = 0
    # Attempts at a task. Each joint action of a turn gets feedback, and a group of its own in the next.
    turns: int = 1
    # A group whose mean reward is above this gets no further turn. None always goes on.
    stop_above: float | None = None
    # A run whose epochs could have more trajectories than this is refused.
    max_trajectories: int = 1_000_000
    # Sequences that one rank decodes at once.
    concurrency: int = 256
    # Sequences that one rank samples between saves of its progress.
    save_every: int = 1024
    # A resident rank samples its shards as one batch, of up to `save_every` sequences. Rounding then
    # differs from that of jobs.
    merge_shards: bool = False

    def check(self) -> None:
        require_at_least(1, self, "rollout", "tasks", "shards", "turns", "concurrency", "save_every")
        require_at_least(0, self, "rollout", "staleness", "refills")
        require(math.isfinite(self.stop_above or 0), "rollout.stop_above", self.stop_above, "finite, or null")
        require(
            self.shards <= self.tasks, "rollout.shards", self.shards, f"at most rollout.tasks ({self.tasks})"
        )


@dataclass(kw_only=True)
class EvalConfig:
    # Epochs between evaluations. The starting model and the last epoch are always evaluated.
    every: int = 10
    # Stop early once this many evaluations in a row have not beaten the best score. None never does.
    patience: int | None = None
    # The least rise in accuracy, from 0 to 1, that a score must exceed to count as better.
    min_delta: float = 0.0
    # Use only this many of the evaluation tasks. 0 turns evaluation off.
    tasks: int | None = None
    # Samples of each task.
    samples: int = 1
    # Named changes to `decoding`, each scored on its own. null removes one. The first gives the run's score.
    # A `decoding.strategy` of your own goes before these, under its function's name.
    variants: dict[str, Any] = field(default_factory=dict)
    # Another set to evaluate on: dataset@eval.dataset=NAME.
    dataset: DatasetConfig | None = None
    # Further sets, each scored on its own: +dataset@eval.datasets.gsm8k=gsm8k.
    datasets: dict[str, DatasetConfig] = field(default_factory=dict)

    def check(self) -> None:
        require_at_least(1, self, "eval", "every", "samples", "patience")
        require(0 <= self.min_delta < 1, "eval.min_delta", self.min_delta, "at least 0 and below 1")
        require_at_least(0, self, "eval", "tasks")
        if self.dataset:
            self.dataset.check("eval.dataset")
        for name, dataset in self.datasets.items():
            require_label("eval.datasets", name)
            require(name not in self.variants, "eval.datasets", name, "a name that no variant has")
            dataset.check(f"eval.datasets.{name}")
        for name in self.variants:
            require_label("eval.variants", name)


@dataclass(kw_only=True)
class KeepConfig:
    # The weights of this many latest epochs.
    last: int = 1
    # The weights of this many best-scoring epochs.
    best: int = 1
    # The weights of every Nth epoch.
    every: int | None = None


@dataclass(kw_only=True)
class CheckpointConfig:
    # Epochs between saves of the optimiser's state in a resident run. Jobs save it every epoch.
    every: int = 1
    # A resident run copies each checkpoint to main memory, and goes on while a thread writes it.
    background: bool = False
    keep: KeepConfig = field(default_factory=KeepConfig)

    def check(self) -> None:
        require_at_least(1, self, "checkpoint", "every")
        require_at_least(1, self.keep, "checkpoint.keep", "last", "every")
        require_at_least(0, self.keep, "checkpoint.keep", "best")


@dataclass(kw_only=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    # Further sets to train on, each with its own curves and evaluation: +dataset@datasets.code=mbpp. `weight`
    # gives each its share.
    datasets: dict[str, DatasetConfig] = field(default_factory=dict)
    # The reward of one of `datasets` or `eval.datasets`, by its name: +reward@rewards.code=python. The others
    # use `reward`.
    rewards: dict[str, RewardConfig] = field(default_factory=dict)
    environment: EnvironmentConfig = field(default_factory=EnvironmentConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)
    decoding: Decoding = field(default_factory=Decoding)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    team: TeamConfig = field(default_factory=TeamConfig)
    feedback: FeedbackConfig = field(default_factory=FeedbackConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    # Rounds of sample, grade and train.
    epochs: int = 80
    seed: int = 0

    # The run lives in runs_dir/name. By default the name follows from the settings.
    runs_dir: str = "runs"
    name: str | None = None
    engine: EngineConfig = field(default_factory=EngineConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)

    def check(self) -> None:
        check_sizes(self)
        check_graph_size(self)
        require_at_least(0, self, "", "epochs", "seed")
        if self.name is not None:
            plain = self.name.isprintable() and re.fullmatch(r"[^./][^/]{0,119}", self.name)
            require(plain, "name", self.name, "a folder name of up to 120 characters, with no leading dot")
        require(self.runs_dir, "runs_dir", self.runs_dir, "a folder")
        for key, path in (
            ("runs_dir", self.runs_dir),
            ("model.path", self.model.path),
            ("dataset.path", self.dataset.path),
        ):
            known = not os.path.expanduser(path or "").startswith("~")  # noqa: PTH111, as Path's version raises
            require(known, key, path, "a path under the home of a user who exists")
        for key in ("model", "dataset", "reward", "trainer", "warm_start", "decoding", "feedback", "engine"):
            getattr(self, key).check(key)
        for part in (self.rollout, self.team, self.eval, self.checkpoint, self.tracking, self.launcher):
            part.check()
        self.environment.check("environment")
        check_combinations(self)

    def agents(self) -> list[Agent]:
        return self.team.members(self.model, self.decoding, self.trainer.team)

    def eval_sets(self) -> list[str]:
        """The further sets that are evaluated. An entry of `eval.datasets` replaces its namesake."""
        return list(self.datasets | self.eval.datasets)

    def named_datasets(self) -> dict[str, DatasetConfig]:
        """Every dataset, by its key."""
        return (
            {"dataset": self.dataset}
            | ({"eval.dataset": self.eval.dataset} if self.eval.dataset else {})
            | {f"datasets.{name}": dataset for name, dataset in self.datasets.items()}
            | {f"eval.datasets.{name}": dataset for name, dataset in self.eval.datasets.items()}
        )

    def named_rewards(self) -> dict[str, RewardConfig]:
        """Every reward, by its key."""
        return {"reward": self.reward} | {f"rewards.{name}": reward for name, reward in self.rewards.items()}

    @property
    def trains(self) -> bool:
        return bool(self.epochs or self.warm_start.steps)

    @property
    def needs_questions(self) -> bool:
        """An environment's `reset` may write the prompt, but supervised training reads the row's own."""
        supervised = bool(self.warm_start.steps) or self.trainer.method == "sft"
        return supervised or self.environment.name not in ("python", "openenv")

    def variants(self) -> list[str]:
        """The evaluation's variants: none if it is turned off."""
        return list(self._variants())

    def _variants(self) -> dict[str, Any]:
        """Each variant's changes. A user's strategy comes first, and is otherwise decoded as the next is."""
        given = {} if self.eval.tasks == 0 else self.eval.variants
        variants = {name: changes for name, changes in given.items() if changes is not None}
        first = next(iter(variants.values()), None)
        if not (isinstance(first, dict) and "strategy" in first):
            return variants
        strategies = (agent.decoding.strategy for agent in self.agents())
        if (own := next(filter(is_reference, strategies), first["strategy"])) == first["strategy"]:
            return variants
        name = re.sub(r"\W", "_", str(own).rpartition(":")[2], flags=re.ASCII)
        while name in (*variants, *self.eval_sets(), self.dataset.name) or name.startswith("turn_"):
            name = f"own_{name}"
        return {name: {key: first[key] for key in first if not key.startswith("strategy")}} | variants

    def eval_decodings(self, agent: Agent | None = None) -> dict[str, Decoding]:
        base = agent.decoding if agent else self.decoding
        return {
            name: changed(base, changes, f"eval.variants.{name}")
            for name, changes in self._variants().items()
        }

    def resources(self, kind: str) -> Resources:
        """What a job of this kind asks for. One that only calls an endpoint is like a grade job."""
        if kind == "judge" and self.judge.url:
            return self.launcher.resources(kind, like="grade")
        return self.launcher.resources(kind)

    def sampled_weights(self, epoch: int) -> int:
        """The epoch whose weights draw the samples of `epoch`."""
        return max(0, epoch - 1 - self.rollout.staleness)

    def sampler_ranks(self, ranks: int) -> int:
        """How many of a resident run's ranks sample while the others train. With 0, all take turns."""
        asked = self.launcher.sampler_ranks
        require(
            not asked or asked < ranks,
            "launcher.sampler_ranks",
            asked,
            f"fewer than the {ranks} rank(s) in all",
        )
        return 0 if not self.rollout.staleness else ranks // 2 if asked is None else asked

    def group_size(self, purpose: str) -> int:
        """Samples of each task by each agent, in a stage with this purpose."""
        pairs = dict.fromkeys(("pair", "rival"), self.trainer.preferences.candidates)
        return ({"": self.rollout.group_size, "eval": self.eval.samples} | pairs)[purpose]

    @property
    def joints(self) -> int:
        """Joint actions at each node of a training epoch."""
        return int(self.rollout.group_size ** (len(self.agents()) if self.team.joint == "cross" else 1))

    def longest_sequence(self, agent: Agent) -> int:
        """Tokens that a prompt and its completion can have, with room for a history that is encoded anew."""
        if self.environment.enabled:
            return self.environment.max_tokens
        reply = max(each.max_new_tokens for each in (agent.decoding, *self.eval_decodings(agent).values()))
        exchange = 2 * reply + self.feedback.max_characters
        return agent.model.max_prompt_tokens + (self.rollout.turns - 1) * exchange + reply

    @property
    def collects_pairs(self) -> bool:
        return self.trainer.method in ("dpo", "rlhf") and self.trainer.preferences.source == "rewards"

    @property
    def asks_expert(self) -> bool:
        return self.rollout.turns > 1 and self.feedback.mode == "expert_edits"

    @property
    def uses_judge(self) -> bool:
        return self.asks_expert or self.reward.process.enabled
