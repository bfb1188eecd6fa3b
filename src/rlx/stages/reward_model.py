"""Fits a fresh reward model to the pairs so far. Until the next one, its scores are what is trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlx.algorithms.reward_model import fit, reward_model_settings, score
from rlx.config.schema import Config
from rlx.config.sources import REWARD_MODEL
from rlx.plan import Stage, Unit
from rlx.runs.manifest import read_json
from rlx.runs.metrics import METRICS
from rlx.runs.publish import discard, publishing, write_json
from rlx.seeds import derive_seed
from rlx.stages.engines import InferenceEngines
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.progress import UpdateProgress
from rlx.stages.tasks import TaskStore
from rlx.stages.trainers import TrainerCache, write_weights
from rlx.stages.training_data import TrainingData
from rlx.trajectory import Trajectory
from rlx.world import World


@dataclass(frozen=True)
class RewardModelStage:
    cfg: Config
    world: World
    warned: Callable[[], bool]
    files: RunFiles
    models: ModelStore
    tasks: TaskStore
    engines: InferenceEngines
    trainers: TrainerCache

    def run(self, units: Sequence[Unit]) -> None:
        (unit,) = units
        cfg, epoch, last = self.cfg, unit.stage.epoch, self.cfg.agents()[-1]
        inputs = self.files.require_inputs(unit)
        if self.world.leads:
            discard(self.files.run.reward_weights(epoch))
        progress = UpdateProgress(unit, self.world, self.warned, self.files)
        saved = progress.saved
        pairs, seed = (
            TrainingData(cfg, self.files, self.models, self.tasks).collected_pairs(unit.stage),
            derive_seed(cfg.seed, REWARD_MODEL, epoch),
        )

        self.engines.rest()
        start = (
            self.models.source(REWARD_MODEL)
            if REWARD_MODEL in self.models.sources
            else self.models.weights(0, last)
        )
        trainer = self.trainers.open(
            saved / "weights" if saved else start,
            saved / "state" if saved else None,
            reward_model_settings(cfg.trainer),
            last.model.dtype,
            scalar_head=True,
            freeze_backbone=cfg.trainer.preferences.reward_model.freeze_backbone,
            seed=seed,
        )
        loop = progress.loop({"": trainer})
        metrics = fit(trainer, *_reader(cfg, self.models), pairs, cfg.trainer.preferences, loop, seed=seed)
        with publishing(self.files.run.reward_weights(epoch), inputs, self.world) as draft:
            write_weights({"": trainer}, draft)
        trainer.close()
        if self.world.leads:
            with self.files.publishing(unit) as draft:
                write_json(draft / METRICS, {f"reward_model/{key}": value for key, value in metrics.items()})
            discard(self.files.run.progress(unit))


def rescored(
    stage: Stage,
    trajectories: Sequence[Trajectory],
    cfg: Config,
    files: RunFiles,
    models: ModelStore,
    trainers: TrainerCache,
) -> list[Trajectory]:
    """Collective. With the rewards of the model that the stage reads; none if that had nothing to learn."""
    (fitted,) = (need for need in stage.needs if need.kind == "reward_model")
    if not read_json(files.run.output(*fitted.units) / METRICS)["reward_model/steps"]:
        return []
    weights = files.require(files.run.reward_weights(fitted.epoch))
    model = trainers.frozen(REWARD_MODEL, weights, cfg.agents()[-1].model.dtype, scalar_head=True)
    return score(model, *_reader(cfg, models), trajectories)


def _reader(cfg: Config, models: ModelStore) -> tuple[object, list[str]]:
    """The tokenizer, and the agents' names, with which the model reads a joint action."""
    role = REWARD_MODEL if REWARD_MODEL in models.sources else cfg.agents()[-1].name
    return models.tokenizer(role), [agent.name for agent in cfg.agents()]
