"""The trainers and frozen models that a rank keeps in memory between stages. Every method is collective."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.runs.manifest import is_published
from rlx.runs.publish import publishing
from rlx.stages.devices import has_gpu
from rlx.stages.files import RunFiles
from rlx.training.config import TrainerConfig
from rlx.world import World

if TYPE_CHECKING:
    from rlx.models.policy import Policy
    from rlx.models.saving import Snapshot
    from rlx.training.scorer import Scorer
    from rlx.training.trainer import Trainer

# Every model that a stage trains, by its folder in a checkpoint.
Trainers = dict[str, "Trainer"]


class TrainerCache:
    def __init__(self, cfg: TrainerConfig, world: World, files: RunFiles) -> None:
        self._cfg, self._world, self._run, self._clock = cfg, world, files.run, files.clock
        self.background = files.background
        # Each by its purpose, with the weights that it holds.
        self._frozen: dict[str, tuple[Path, Scorer]] = {}
        # With the epoch that they have reached.
        self._trainers: tuple[int, Trainers] | None = None

    def frozen(self, purpose: str, weights: Path, dtype: str, scalar_head: bool = False) -> "Scorer":
        from rlx.training.scorer import Scorer

        if purpose not in self._frozen or self._frozen[purpose][0] != weights:
            # Let go of the old one first, so that the device never holds two.
            self._frozen.pop(purpose, None)
            with self._clock.loading():
                self._run.verify(weights, self._world)
                scorer = Scorer(weights, self._cfg, self._world, dtype, scalar_head=scalar_head)
            self._frozen[purpose] = weights, scorer
        return self._frozen[purpose][1]

    def open(
        self, weights: Path, state: Path | None, settings: TrainerConfig, dtype: str, **options: Any
    ) -> "Trainer":
        from rlx.training.trainer import Trainer

        with self._clock.loading():
            has_gpu()
            for folder in filter(None, (weights, state)):
                self._run.verify(folder, self._world)
            trainer = Trainer(weights, settings, self._world, dtype, **options)
            if state:
                trainer.load_state(state)
        return trainer

    @cached_property
    def snapshot(self) -> "Snapshot":
        from rlx.models.saving import Snapshot

        return Snapshot()

    def take(self, epoch: int, load: Callable[[], Trainers]) -> Trainers:
        """The trainers as they were after `epoch`, for the caller to change."""
        held, self._trainers = self._trainers, None
        return held[1] if held and held[0] == epoch else load()

    def hold(self, epoch: int, trainers: Trainers) -> None:
        self._trainers = epoch, trainers

    def copy_weights(self, weights: Path, policy: "Policy | None") -> bool:
        """Give a sampler's `policy` these weights from memory, if they are there. Returns whether it did."""
        epoch, trainers = self._trainers or (-1, {})
        held = [each for folder, each in trainers.items() if weights == self._run.weights(epoch) / folder]
        if not self._world.any(bool(held) and policy is not None):
            return False
        held[0].copy_weights_to(policy)
        return True

    def save_state(self) -> None:
        """Publish the optimiser state that is in memory, unless it is on disk already."""
        self.background.wait()
        if self._trainers:
            epoch, trainers = self._trainers
            target = self._run.state(epoch)
            if not self._world.broadcast(is_published(target)):
                with publishing(target, world=self._world) as draft:
                    write_states(trainers, draft)


def write_weights(trainers: Trainers, folder: Path, snapshot: "Snapshot | None" = None) -> None:
    for name, trainer in trainers.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        trainer.save_weights(folder / name, snapshot)


def write_states(trainers: Trainers, folder: Path, snapshot: "Snapshot | None" = None) -> None:
    for name, trainer in trainers.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        trainer.save_state(folder / name, snapshot)
