"""Every setting of a run.

A released default never changes, and a new key's default keeps the old behaviour: a run's identity lists
only what differs from these defaults.
"""

import os
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.launcher import LauncherConfig
from rlx.data.config import DatasetConfig
from rlx.errors import RlxError, require
from rlx.models.config import ModelConfig
from rlx.rewards.config import RewardConfig
from rlx.sampling.decoding import Decoding
from rlx.training.config import TrainerConfig, WarmStartConfig


def _require_at_least(least: int, cfg: object, key: str, *names: str) -> None:
    for name in names:
        value = getattr(cfg, name)
        require(value is None or value >= least, f"{key}{name}", value, f"at least {least}")


@dataclass(kw_only=True)
class RolloutConfig:
    # Tasks in one epoch.
    tasks: int = 8
    # Samples of each task.
    group_size: int = 8
    # Size of the sample and grade arrays.
    shards: int = 1
    # How many weight versions the sampler may lag behind.
    staleness: int = 0
    # Sequences that one rank decodes at once.
    concurrency: int = 64
    # Sequences that one rank samples between saves of its progress.
    save_every: int = 512

    def check(self) -> None:
        _require_at_least(1, self, "rollout.", "tasks", "shards", "concurrency", "save_every")
        require(self.group_size >= 2, "rollout.group_size", self.group_size, "at least 2, to compare samples")
        require(
            self.shards <= self.tasks, "rollout.shards", self.shards, f"at most rollout.tasks ({self.tasks})"
        )
        require(
            self.staleness == 0, "rollout.staleness", self.staleness, "0: sampling cannot overlap training"
        )


@dataclass(kw_only=True)
class EvalConfig:
    # Epochs between evaluations. The starting model and the last epoch are always evaluated.
    every: int = 10
    # Use only this many of the evaluation tasks. 0 turns evaluation off.
    tasks: int | None = None
    # Samples of each task.
    samples: int = 1
    # Named changes to `decoding`, each scored on its own. null removes one. The first gives the run's score.
    variants: dict[str, Any] = field(default_factory=dict)
    # Another set to evaluate on: dataset@eval.dataset=NAME.
    dataset: DatasetConfig | None = None

    def check(self) -> None:
        _require_at_least(1, self, "eval.", "every", "samples")
        _require_at_least(0, self, "eval.", "tasks")
        if self.dataset:
            self.dataset.check("eval.dataset")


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
    keep: KeepConfig = field(default_factory=KeepConfig)

    def check(self) -> None:
        _require_at_least(1, self, "checkpoint.", "every")
        _require_at_least(1, self.keep, "checkpoint.keep.", "last", "every")
        _require_at_least(0, self.keep, "checkpoint.keep.", "best")


@dataclass(kw_only=True)
class TrackingConfig:
    # By default MLFLOW_TRACKING_URI, or else SQLite beside the runs.
    uri: str | None = None
    experiment: str = "rlx"

    def check(self) -> None:
        require(self.experiment.strip(), "tracking.experiment", self.experiment, "a name")


@dataclass(kw_only=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)
    decoding: Decoding = field(default_factory=Decoding)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    # Rounds of sample, grade and train.
    epochs: int = 80
    seed: int = 0

    # The run lives in runs_dir/name. By default the name follows from the settings.
    runs_dir: str = "runs"
    name: str | None = None
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)

    def check(self) -> None:
        _require_at_least(0, self, "", "epochs", "seed")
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
        for key in ("model", "dataset", "reward", "trainer", "warm_start", "decoding"):
            getattr(self, key).check(key)
        for part in (self.rollout, self.eval, self.checkpoint, self.tracking, self.launcher):
            part.check()
        self.trainer.check_family(self.model.family)
        self.decoding.check_family(self.model.family)
        for name, decoding in self.eval_decodings().items():
            decoding.check(f"eval.variants.{name}")
            decoding.check_family(self.model.family, f"eval.variants.{name}")

    def eval_decodings(self) -> dict[str, Decoding]:
        """The evaluation's variants by name: none if it is turned off."""
        variants = {} if self.eval.tasks == 0 else self.eval.variants
        return {name: self._vary(name, changes) for name, changes in variants.items() if changes is not None}

    def _vary(self, name: str, changes: Any) -> Decoding:
        key = f"eval.variants.{name}"
        require(re.fullmatch(r"[\w-]+", name), "eval.variants", name, "a name of letters, digits, - and _")
        known = [item.name for item in fields(Decoding)]
        valid = isinstance(changes, dict) and changes.keys() <= set(known)
        require(valid, key, changes, f"a mapping with keys among {', '.join(known)}")
        try:
            typed = OmegaConf.merge(OmegaConf.structured(self.decoding), changes)
        except OmegaConfBaseException as error:
            raise RlxError(f"{key}: {str(error).splitlines()[0]}") from error
        return replace(self.decoding, **OmegaConf.to_container(typed))  # type: ignore[arg-type]
