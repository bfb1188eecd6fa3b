"""Turns an epoch's data into the next weights. Epoch 0's train is the supervised warm start."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.sources import VALUE
from rlx.config.team import Agent
from rlx.plan import Graph, Unit
from rlx.runs.advantages import write_advantages
from rlx.runs.checkpoints import CHECKPOINT
from rlx.runs.metrics import METRICS
from rlx.runs.origin import inherited_state, origin_of
from rlx.runs.publish import clear_drafts, discard, write_json
from rlx.seeds import derive_seed
from rlx.stages.checkpointing import CheckpointPublisher
from rlx.stages.engines import InferenceEngines
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.progress import UpdateProgress
from rlx.stages.tasks import TaskStore
from rlx.stages.trainers import TrainerCache, Trainers
from rlx.stages.training_data import TrainingData
from rlx.stages.updates import EpochUpdate
from rlx.training.config import TrainerConfig
from rlx.training.trainer import Trainer
from rlx.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainStage:
    cfg: Config
    world: World
    warned: Callable[[], bool]
    files: RunFiles
    models: ModelStore
    tasks: TaskStore
    engines: InferenceEngines
    trainers: TrainerCache
    graph: Graph
    state_every: int

    def run(self, units: Sequence[Unit]) -> None:
        (unit,) = units
        cfg, epoch = self.cfg, unit.stage.epoch
        input_ids = self.files.check_inputs(unit)
        if self.world.leads:
            # A requeued job may have got this far before.
            for folder in (self.files.run.state(epoch), self.files.run.weights(epoch)):
                discard(folder)
            clear_drafts(self.files.run.epoch(epoch))
        progress = UpdateProgress(unit, self.world, self.warned, self.files)
        saved = progress.saved

        self.engines.rest()
        trainers = self.trainers.take(epoch - 1, lambda: self._load_trainers(epoch, saved))
        for trainer in trainers.values():
            trainer.epoch = epoch and self.tasks.epochs_before + epoch
        data, loop = TrainingData(cfg, self.files, self.models, self.tasks), progress.loop(trainers)
        update = EpochUpdate(cfg, self.world, self.files, self.models, data, self.trainers, trainers, loop)
        result = update.run(unit.stage)
        learned = result.step_metrics
        log.info("Epoch %d: %s", epoch, ", ".join(f"{key} {value:.4g}" for key, value in learned.items()))
        prefix = "train/" if epoch else "warm_start/"
        metrics = {prefix + key: value for key, value in (result.data_metrics | learned).items()}

        # Saved progress is about to go, and may have been the only state for several epochs.
        with_state = epoch > 0 and (bool(saved) or epoch % self.state_every == 0 or epoch == cfg.epochs)

        def write_output(draft: Path) -> None:
            write_json(draft / METRICS, metrics)
            write_json(draft / CHECKPOINT, {"with_state": with_state})
            if result.trained:
                write_advantages(draft, result.trained)

        publisher = CheckpointPublisher(cfg, self.world, self.files, self.graph, self.trainers.snapshot)
        publisher.publish(unit, input_ids, trainers, with_state, write_output, learned.get("tokens", 0))
        if epoch:
            self.trainers.hold(epoch, trainers)
        else:
            for trainer in trainers.values():
                trainer.close()

    def _inherited_state(self, folder: str) -> Path | None:
        """A fork's first epoch goes on from its parent's optimiser."""
        origin = origin_of(self.files.run)
        if not (origin and folder in origin.state):
            return None
        return self.files.require(inherited_state(self.files.run)) / folder

    def _load_trainers(self, epoch: int, saved: Path | None) -> Trainers:
        """As they are before `epoch`, or where its saved progress has got to."""
        cfg = self.cfg
        if saved:
            checkpoint = saved / "weights", saved / "state"
        elif epoch > 1:
            checkpoint = (
                self.files.require(self.files.run.weights(epoch - 1)),
                self.files.require(self.files.run.state(epoch - 1)),
            )
        else:
            checkpoint = None

        def load(name: str, role: str, agent: Agent, settings: TrainerConfig) -> Trainer:
            state: Path | None
            if checkpoint:
                weights, state = checkpoint[0] / name, checkpoint[1] / name
            else:
                has_own = epoch == 0 or (role == VALUE and VALUE in self.models.sources)
                weights = self.models.source(role) if has_own else self.models.weights(0, agent)
                state = self._inherited_state(name)
            seed = derive_seed(cfg.seed, role)
            return self.trainers.open(
                weights, state, settings, agent.model.dtype, scalar_head=role == VALUE, seed=seed
            )

        settings = cfg.trainer if epoch else replace(cfg.trainer, lr=cfg.warm_start.lr)
        trainers = {
            agent.folder: load(agent.folder, agent.name, agent, cfg.team.trainer_for(agent.name, settings))
            for agent in cfg.agents()
        }
        if epoch and cfg.trainer.value.enabled:
            trainers[VALUE] = load(VALUE, VALUE, self.cfg.agents()[0], settings.for_value())
        return trainers
