"""A train stage's update under each `trainer.method`: it reads the data and calls the algorithm."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch

from rlx.algorithms.dpo import update_dpo
from rlx.algorithms.method import Method
from rlx.algorithms.policy_gradient import update_policy
from rlx.algorithms.supervised import update_sft, warm_start
from rlx.config.schema import Config
from rlx.config.sources import TEACHER, VALUE
from rlx.config.team import Agent
from rlx.errors import RlxError
from rlx.plan import Stage
from rlx.plugins import is_reference
from rlx.rewards.grader import check_timeouts
from rlx.runs.publish import discard
from rlx.runs.totals import training_metrics
from rlx.seeds import derive_seed
from rlx.serving.sampler import uses_vllm
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.reward_model import rescored
from rlx.stages.trainers import TrainerCache, Trainers
from rlx.stages.training_data import TrainingData
from rlx.training.loop import Metrics, StepLoop, UpdateResult
from rlx.training.schedule import mean_rate
from rlx.training.scorer import Scorer
from rlx.trajectory import Trajectory
from rlx.world import World

log = logging.getLogger(__name__)

# How agents' metrics make the team's, where it is not by their mean.
_TEAM: dict[str, Callable[[list[float]], float]] = {"steps": max, "staleness": max, "tokens": sum}


@dataclass(frozen=True)
class EpochResult:
    # Of the optimiser's steps, and of the data itself.
    step_metrics: Metrics
    data_metrics: Metrics = field(default_factory=dict)
    # The responses that were trained on, with their advantages.
    trained: Sequence[Trajectory] = ()


@dataclass(frozen=True)
class EpochUpdate:
    cfg: Config
    world: World
    files: RunFiles
    models: ModelStore
    data: TrainingData
    cache: TrainerCache
    trainers: Trainers
    loop: StepLoop

    def run(self, stage: Stage) -> EpochResult:
        """Collective."""
        if stage.epoch == 0:
            return self._warm_start()
        methods = {"rl": self._rl, "rlhf": self._rl, "sft": self._sft, "dpo": self._dpo}
        epoch = self.data.tasks.epochs_before + stage.epoch
        result = methods[self.cfg.trainer.method](stage, derive_seed(self.cfg.seed, "train", epoch))
        return replace(result, step_metrics=result.step_metrics | self._rates(epoch, result.step_metrics))

    def _rates(self, epoch: int, metrics: Metrics) -> Metrics:
        def own(agent: Agent) -> UpdateResult:
            steps = int(metrics.get(f"{agent.name}/steps", metrics["steps"]))
            return UpdateResult({"lr": mean_rate(self.trainers[agent.folder].cfg, epoch, steps)})

        return self._team_metrics(list(map(own, self.cfg.agents())))

    def _rl(self, stage: Stage, seed: int) -> EpochResult:
        cfg = self.cfg
        # Only a reward model and a user's advantage read texts.
        texts = cfg.trainer.method == "rlhf" or is_reference(cfg.trainer.advantage)
        trajectories = self.files.lazy_trajectories(
            [need for need in stage.needs if need.shards], texts=texts
        )
        measured = training_metrics(trajectories, cfg)
        if cfg.trainer.method == "rl":
            self._check_grades(stage, trajectories)
        self._check_judge(stage, measured)
        if cfg.trainer.method == "rlhf":
            trajectories = rescored(stage, trajectories, cfg, self.files, self.models, self.cache)
            if not trajectories:
                log.warning("No learning signal: the reward model had no pairs. No step is taken.")
                return EpochResult({"loss": 0.0, "grad_norm": 0.0, "steps": 0.0}, measured)
            measured["model_reward"] = fmean(item.grade.reward for item in trajectories if item.grade)
        if stage.epoch == 1 and cfg.trainer.has_idle_kl and self.world.leads:
            log.warning(
                "trainer.kl_coef does nothing in an epoch of one step. See trainer.reference_kl_coef."
            )

        def update(agent: Agent) -> UpdateResult:
            policy = self.trainers[agent.folder]
            # The first format's agents all shared one model's views, and its saved scores are of those.
            settings = cfg.trainer if self.loop.migrated else policy.cfg
            method = Method(settings, policy.checkpoint.family, policy.checkpoint.own_stop_ids)
            return update_policy(
                policy,
                method,
                trajectories,
                agent.decoding,
                self.loop,
                epoch=stage.epoch,
                seed=seed,
                agent=cfg.agents().index(agent),
                value=self.trainers.get(VALUE),
                reference=self._reference(agent) if method.needs_reference else None,
                behaviour=self._behaviour(agent, method, stage.epoch),
                teacher=self._teacher(agent) if method.needs_teacher else None,
                chunk_tokens=cfg.reward.process.chunk_tokens if cfg.reward.process.enabled else None,
            )

        results = self.loop.each(cfg.agents(), update)
        advantages = (pair for result in results for pair in result.advantages)
        trained = [replace(trajectories[place], advantage=advantage) for place, advantage in advantages]
        return EpochResult(self._team_metrics(results), measured, trained)

    def _dpo(self, stage: Stage, seed: int) -> EpochResult:
        cfg, agents = self.cfg, self.cfg.agents()
        metrics = update_dpo(
            [self.trainers[agent.folder] for agent in agents],
            self.data.collected_pairs(stage) if cfg.collects_pairs else self.data.written_pairs(stage),
            [agent.decoding for agent in agents],
            self.loop,
            seed=seed,
            references=list(map(self._reference, agents)) if cfg.trainer.preferences.reference else None,
        )
        # An agent's own metrics come with its number before them.
        named = {}
        for key, value in metrics.items():
            number, _, name = key.rpartition("/")
            named[f"{agents[int(number)].name}/{name}" if number and len(agents) > 1 else name] = value
        fresh = [need for need in stage.needs if need.purpose == "pair" and need.epoch == stage.epoch]
        return EpochResult(named, training_metrics(self.files.trajectories(fresh), cfg) if fresh else {})

    def _sft(self, stage: Stage, seed: int) -> EpochResult:
        tasks = self.data.tasks.for_epoch(stage)

        def update(agent: Agent) -> UpdateResult:
            trainer = self.trainers[agent.folder]
            solved = self.data.solved(agent, trainer.checkpoint, tasks)
            return UpdateResult(update_sft(trainer, solved, agent.decoding, self.loop, seed=seed))

        return EpochResult(self._team_metrics(self.loop.each(self.cfg.agents(), update)))

    def _warm_start(self) -> EpochResult:
        cfg, seed = self.cfg.warm_start, derive_seed(self.cfg.seed, "warm start")
        tasks = self.data.tasks.for_warm_start(seed)

        def update(agent: Agent) -> UpdateResult:
            trainer = self.trainers[agent.folder]
            solved = self.data.solved(agent, trainer.checkpoint, tasks)
            return UpdateResult(warm_start(trainer, solved, cfg, agent.decoding, self.loop, seed=seed))

        return EpochResult(self._team_metrics(self.loop.each(self.cfg.agents(), update)))

    def _team_metrics(self, results: Sequence[UpdateResult]) -> Metrics:
        own = [result.metrics for result in results]
        if len(own) == 1:
            return own[0]
        shared = [key for key in own[0] if all(key in each for each in own)]
        team = {key: float(_TEAM.get(key, fmean)([each[key] for each in own])) for key in shared}
        pairs = zip(self.cfg.agents(), own, strict=True)
        return team | {f"{agent.name}/{key}": value for agent, each in pairs for key, value in each.items()}

    def _behaviour(self, agent: Agent, method: Method, epoch: int) -> Scorer | None:
        """The older weights that drew the epoch's responses, where the update needs them."""
        cfg, drawn_by = self.cfg, self.cfg.sampled_weights(epoch)
        # vLLM loads weights by itself, so it is checked against those that it should have had.
        checked = cfg.trainer.max_logprob_gap and uses_vllm(
            cfg.engine, method.family, torch.cuda.is_available()
        )
        if drawn_by < epoch - 1 and (
            checked or not method.cfg.replays_exactly(method.family, agent.decoding)
        ):
            return self.cache.frozen("behaviour", self.models.weights(drawn_by, agent), agent.model.dtype)
        return None

    def _reference(self, agent: Agent) -> Scorer:
        return self.cache.frozen(
            f"reference of {agent.name}", self.models.weights(0, agent), agent.model.dtype
        )

    def _teacher(self, agent: Agent) -> Scorer:
        return self.cache.frozen(TEACHER, self.models.source(TEACHER), agent.model.dtype)

    def _discard_inputs(self, stage: Stage, kind: str) -> None:
        """Once every rank has read them. With these gone, a resume makes them again."""
        self.world.barrier()
        for unit in (unit for need in stage.needs if need.kind == kind for unit in need.units):
            discard(self.files.run.output(unit))

    def _check_grades(self, stage: Stage, trajectories: Sequence[Trajectory]) -> None:
        try:
            check_timeouts(
                [each.grade for each in trajectories if each.grade and not each.agent], self.cfg.reward
            )
        except RlxError:
            self._discard_inputs(stage, "grade")
            raise

    def _check_judge(self, stage: Stage, measured: Metrics) -> None:
        if not (verdicts := measured.get("judge/verdicts")):
            return
        if measured["judge/unanswered"] == verdicts:
            self._discard_inputs(stage, "judge")
            raise RlxError(
                "The judge answered none of this epoch's questions: it withheld every reply, or they were "
                "too long for it. Check the endpoint and resume, or start a new run with a higher "
                "judge.model.max_prompt_tokens."
            )
        if (unreadable := measured["judge/unreadable"]) > verdicts / 2:
            log.warning(
                "%d of %d verdicts were unreadable, so outcomes took their place.", unreadable, verdicts
            )
