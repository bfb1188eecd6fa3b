"""Folds the last epoch's LoRA adapters into whole models, for final/."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlx.config.schema import Config
from rlx.models.merging import merge
from rlx.plan import Unit
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.world import World


@dataclass(frozen=True)
class MergeStage:
    cfg: Config
    world: World
    files: RunFiles
    models: ModelStore

    def run(self, units: Sequence[Unit]) -> None:
        (unit,) = units
        if self.world.leads:
            with self.files.publishing(unit) as draft:
                for agent in self.cfg.agents():
                    (draft / agent.folder).mkdir(exist_ok=True)
                    adapters = self.models.weights(unit.stage.epoch, agent)
                    merge(adapters, draft / agent.folder, self.files.run.final / agent.folder)
