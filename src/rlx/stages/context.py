"""What a stage works with. Everything heavy is loaded on first use and kept for the next stage."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.config.schema import Config
from rlx.data.table import TaskTable
from rlx.errors import RlxError
from rlx.plan import Graph, Unit
from rlx.rewards.grader import Grader
from rlx.runs.directory import Run
from rlx.runs.fingerprint import fingerprint
from rlx.runs.publish import MANIFEST, appears, damage, is_published, publishing
from rlx.training.config import TrainerConfig
from rlx.world import World

if TYPE_CHECKING:
    from rlx.models.policy import Policy
    from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """The stage was warned that time is running out, and has saved its progress."""


@dataclass
class Context(ExitStack):
    run: Run
    cfg: Config
    graph: Graph
    world: World = field(default_factory=World)
    # Epochs between saves of the optimiser's state: 1 unless this process lives to train the next epoch.
    state_every: int = 1
    # CPUs that this rank may keep busy; None for all that it can see.
    cpus: int | None = None
    warned: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        super().__init__()
        # Each with the epoch whose weights it holds.
        self._policy: tuple[int, Policy] | None = None
        self._trainer: tuple[int, Trainer] | None = None

    def require(self, folder: Path) -> Path:
        """Slurm starts a job whose failed parent it has forgotten, so no input is taken on trust."""
        if not appears(folder / MANIFEST, self.cfg.launcher.filesystem_wait_s):
            raise RlxError(f"The input {folder} is missing: the stage that makes it did not finish.")
        if problem := damage(folder):
            raise RlxError(f"{problem}.")
        return folder

    def require_inputs(self, unit: Unit) -> dict[str, str]:
        for source in unit.inputs:
            self.require(self.run.output(source))
        return self.run.input_ids(unit)

    def starting_model(self) -> Path:
        folder, pinned = self.run.starting_model, self.run.pins.digests.get("model.path")
        if not folder.is_dir():
            raise RlxError(f"The model {folder} is not visible here. It must be on a shared file system.")
        if pinned and fingerprint(folder) != pinned:
            raise RlxError(f"The model in {folder} has changed since the run was launched. Restore it.")
        return folder

    def model(self, epoch: int) -> Path:
        folder = self.run.model(self.cfg, epoch)
        return self.starting_model() if folder == self.run.starting_model else self.require(folder)

    @cached_property
    def tables(self) -> dict[str, TaskTable]:
        return {split: TaskTable(self.run.tasks(split)) for split in ("train", "eval")}

    @cached_property
    def grader(self) -> Grader:
        workers = self.cfg.reward.workers or self.cpus
        grader = Grader(
            self.cfg.reward, self.run.pins.reward_sources, workers=workers, hidden=[self.run.path.parent]
        )
        return self.enter_context(grader)

    @cached_property
    def tokenizer(self) -> Any:
        from rlx.models.tokenizer import load_tokenizer

        return load_tokenizer(self.run.path / "prepare" / "tokenizer")

    def policy(self, epoch: int) -> "Policy":
        """The sampler's own copy of the weights after `epoch`. Collective."""
        from rlx.models.loading import load_policy

        _check_gpus()
        if not (self._policy and self._policy[0] == epoch):
            if self._policy and self._trainer and self._trainer[0] == epoch:
                self._trainer[1].copy_weights_to(self._policy[1])
                self._policy = epoch, self._policy[1]
            else:
                # Let go of the old copy first, so that the device never holds two.
                self._policy = None
                self._policy = epoch, load_policy(self.model(epoch), dtype=self.cfg.model.dtype)
        return self._policy[1]

    def take_trainer(self, epoch: int) -> "Trainer":
        """The trainer as it was after `epoch`, for the caller to change. Collective."""
        held, self._trainer = self._trainer, None
        if held and held[0] == epoch:
            return held[1]
        state = self.require(self.run.state(epoch)) if epoch else None
        return self.load_trainer(self.cfg.trainer, self.model(epoch), state)

    def load_trainer(self, settings: TrainerConfig, weights: Path, state: Path | None = None) -> "Trainer":
        from rlx.training.trainer import Trainer

        _check_gpus()
        trainer = Trainer(weights, settings, self.world, self.cfg.model.dtype)
        if state:
            trainer.load_state(state)
        return trainer

    def hold_trainer(self, epoch: int, trainer: "Trainer") -> None:
        self._trainer = epoch, trainer

    def save_state(self) -> None:
        """Publish the optimiser state that is in memory, unless it is on disk already. Collective."""
        if self._trainer:
            epoch, trainer = self._trainer
            if not self.world.broadcast(is_published(self.run.state(epoch))):
                with publishing(self.run.state(epoch), world=self.world) as draft:
                    trainer.save_state(draft)


@cache
def _check_gpus() -> None:
    """A rank that was given GPUs must not quietly spend days on the CPU beside them."""
    import torch

    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given == "" or torch.cuda.is_available():
        return
    if Path("/dev/nvidiactl").exists():
        raise RlxError(
            f"This machine has an NVIDIA driver, but torch {torch.__version__} cannot use CUDA. Install a "
            "torch that matches the driver, or set launcher.gpus_per_node=0 to run on the CPU."
        )
    if given:
        log.warning("Running on the CPU: GPUs were assigned (%s), but this machine has no driver.", given)
