"""Builds each kind of stage from what it needs. No stage imports this."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from rlx import plugins
from rlx.config.schema import Config
from rlx.environments.pool import EnvironmentPool
from rlx.plan import Graph, Stage, Unit, plan
from rlx.rewards.grader import Grader
from rlx.runs.directory import Run
from rlx.runs.origin import evaluated_run
from rlx.runs.stopping import shortened, stop_if_stalled
from rlx.runs.timing import Clock
from rlx.stages.batches import BatchRunner
from rlx.stages.engines import InferenceEngines
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.tasks import TaskStore
from rlx.stages.trainers import TrainerCache
from rlx.world import World


class Runnable(Protocol):
    def run(self, units: Sequence[Unit]) -> None:
        """Collective. Publishes the units, or saves its progress and raises Interrupted."""


class StageRunner(ExitStack):
    """Owns what a rank keeps from stage to stage, until it is closed. Models are loaded on first use.

    `state_every` is the epochs between saves of the optimiser's state: 1 unless this process lives to train
    the next epoch. `cpus` is how many this rank may keep busy, or None for all that it can see.
    """

    def __init__(
        self,
        run: Run,
        cfg: Config,
        graph: Graph,
        world: World | None = None,
        state_every: int = 1,
        cpus: int | None = None,
        warned: Callable[[], bool] = lambda: False,
        clock: Clock | None = None,
    ) -> None:
        super().__init__()
        self.run, self.graph, self.warned = run, graph, warned
        self.world, self.clock = world or World(), clock or Clock()
        self._cfg, self._state_every, self._cpus = cfg, state_every, cpus
        self._runs_dir = (evaluated_run(run) or run).path.parent
        self._files = RunFiles(run, self.clock, cfg.launcher.filesystem_wait_s)
        self._models, self._tasks = ModelStore(cfg, self._files), TaskStore(cfg, self._files)
        self.trainers = TrainerCache(cfg.trainer, self.world, self._files)
        self._engines = InferenceEngines(cfg, self.world, self._files, self._models, self.trainers)
        self.callback(self._engines.close)
        self.enter_context(plugins.pinned(run.pins.plugin_sources))

    def stage(self, kind: str) -> Runnable:
        """Each is imported only when needed, so that a grade job never loads torch."""
        cfg, world, warned, files = self._cfg, self.world, self.warned, self._files
        models, tasks, engines, trainers = self._models, self._tasks, self._engines, self.trainers
        batches = BatchRunner(cfg, world, warned, files, tasks)
        match kind:
            case "prepare":
                from rlx.stages.prepare import PrepareStage

                return PrepareStage(cfg, world, files, models, tasks)
            case "sample":
                from rlx.stages.sample import SampleStage

                return SampleStage(
                    cfg, models, tasks, engines, batches, self._environments, lambda: self._grader
                )
            case "grade":
                from rlx.stages.grade import GradeStage

                return GradeStage(cfg, world, files, tasks, self._grader)
            case "advise":
                from rlx.stages.expert import ExpertFeedbackStage

                return ExpertFeedbackStage(cfg, tasks, engines, batches)
            case "judge":
                from rlx.stages.judge import JudgeStage

                return JudgeStage(cfg, models, tasks, engines, batches)
            case "train":
                from rlx.stages.train import TrainStage

                return TrainStage(
                    cfg, world, warned, files, models, tasks, engines, trainers, self.graph, self._state_every
                )
            case "reward_model":
                from rlx.stages.reward_model import RewardModelStage

                return RewardModelStage(cfg, world, warned, files, models, tasks, engines, trainers)
            case "merge":
                from rlx.stages.merge import MergeStage

                return MergeStage(cfg, world, files, models)
        raise ValueError(f"There is no stage of the kind {kind!r}.")

    def stops_early(self, before: Stage) -> bool:
        """Collective. Whether the evaluations so far have ended the run. If so, `graph` is cut short."""
        cfg = self._cfg
        if not cfg.eval.patience or ((before.weights or 0) % cfg.eval.every and not before.evaluates):
            return False
        stops = self.world.leads and stop_if_stalled(self.run, cfg, self.graph)
        if epochs := self.world.broadcast(stops and shortened(self.run, cfg).epochs):
            self.graph = plan(replace(cfg, epochs=epochs))
        return bool(epochs)

    def awaited_scores(self, stage: Stage) -> list[Unit]:
        """Under early stopping, an epoch is not trained before the one before it has been judged."""
        if not self._cfg.eval.patience or stage.name != "train":
            return []
        return [unit for each in self.graph.evaluations if each.epoch == stage.weights for unit in each.units]

    @cached_property
    def _environments(self) -> EnvironmentPool:
        cfg, sources = self._cfg, self.run.pins.plugin_sources
        return self.enter_context(
            EnvironmentPool(cfg.environment, sources, cfg.reward.sandbox, [self._runs_dir])
        )

    @cached_property
    def _grader(self) -> Grader:
        cfg = self._cfg
        grader = Grader(
            cfg.reward,
            self.run.pins.reward_sources,
            feedback=cfg.feedback if cfg.rollout.turns > 1 else None,
            by_dataset=cfg.rewards,
            stop_on_timeouts=True,
            workers=cfg.reward.workers or self._cpus,
            hidden=[self._runs_dir],
        )
        return self.enter_context(grader)
