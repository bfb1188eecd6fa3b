"""Draws each agent's completions at every node of a turn, for training, for pairs or for evaluation.

In an environment it plays whole episodes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlx.algorithms.groups import form_groups
from rlx.config.schema import Config
from rlx.config.sources import comparator_role
from rlx.config.team import Agent
from rlx.data.task import Task
from rlx.environments.pool import EnvironmentPool
from rlx.models.prompts import encode_prompt
from rlx.plan import COMPARATOR, Stage, Unit
from rlx.rewards.grader import Grader
from rlx.rollout.episodes import EpisodeRules, with_episodes
from rlx.rollout.generation import FixedWeights, GroupRequest, sample_groups
from rlx.rollout.grading import grade_actions
from rlx.rollout.scheduler import play_groups
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.serving.sampler import Sampler
from rlx.stages.batches import BatchRunner, TaskBatch
from rlx.stages.engines import InferenceEngines
from rlx.stages.model_store import ModelStore
from rlx.stages.tasks import TaskStore, as_seen_by
from rlx.trajectory import TaskKey, Trajectory
from rlx.tree import Node, grouped, join, next_nodes


@dataclass(frozen=True)
class _AgentSampler:
    index: int
    agent: Agent
    # Whose model answers for the agent: its own, or a comparator.
    role: str
    sampler: Sampler | None


@dataclass(frozen=True)
class SampleStage:
    cfg: Config
    models: ModelStore
    tasks: TaskStore
    engines: InferenceEngines
    batches: BatchRunner
    environments: EnvironmentPool
    # Only dynamic sampling starts one.
    grader: Callable[[], Grader]

    def run(self, units: Sequence[Unit]) -> None:
        agents = self.cfg.agents()
        models = [self._model(units[0].stage, agent) for agent in agents]
        drivers = self.engines.drivers([weights for _, weights in models])
        samplers = [
            _AgentSampler(index, agent, role, self.engines.sampler(role, agent, weights, drivers))
            for index, (agent, (role, weights)) in enumerate(zip(agents, models, strict=True))
        ]
        refills = self.cfg.rollout.refills and not units[0].stage.purpose
        self.batches.run(units, drivers, partial(self._refilled if refills else self._sample, samplers))

    def _refilled(self, samplers: Sequence[_AgentSampler], batch: TaskBatch) -> list[Trajectory]:
        """Dynamic sampling. Each place in the batch has its own spare tasks, so no sharding changes them.

        The dropped groups are kept too, so that the epoch's mean reward is that of all it sampled.
        """
        stage, names = batch.unit.stage, [each.agent.name for each in samplers]
        successors, found = self.tasks.successors(stage.epoch), []
        while batch.tasks:
            found += (sampled := self._sample(samplers, batch))
            actions = join([item for item in sampled if item.task_key in successors], "aligned")
            if not actions:
                break
            grade_actions(actions, self.tasks.read(stage, batch.tasks), names, self.grader(), stage.epoch)
            groups = form_groups([item for (item,) in actions], self.cfg.trainer)
            open_places = successors.keys() - {group.members[0].task_key for group in groups}
            batch = replace(batch, tasks=[successors[key] for key in batch.tasks if key in open_places])
        return found

    def _model(self, stage: Stage, agent: Agent) -> tuple[str, Path]:
        assert stage.weights is not None
        if stage.purpose == COMPARATOR and (role := comparator_role(agent)) in self.models.sources:
            return role, self.models.source(role)
        return agent.name, self.models.weights_or_promise(stage.weights, agent)

    def _sample(self, samplers: Sequence[_AgentSampler], batch: TaskBatch) -> list[Trajectory]:
        cfg, stage = self.cfg, batch.unit.stage
        tasks = self.tasks.read(stage, batch.tasks)
        variants: Sequence[str | None] = cfg.variants() if stage.evaluates else [None]
        if stage.turn:
            nodes = next_nodes(self.batches.inputs(batch), stage.turn)
        else:
            nodes = [Node(*key, variant) for key in batch.tasks for variant in variants]

        # By node, so that a shard's order does not depend on how it was divided.
        found: list[list[Trajectory]] = [[] for _ in nodes]
        team = [each.agent for each in samplers]
        for own in samplers:
            assert own.sampler and stage.weights is not None
            self.engines.rest(but=own.sampler)
            decodings = cfg.eval_decodings(own.agent)
            seen = {key: as_seen_by(own.agent, team, task) for key, task in tasks.items()}
            for variant, places in grouped(range(len(nodes)), lambda place: nodes[place].variant).items():
                decoding = decodings[variant] if variant else own.agent.decoding
                asked = [nodes[place] for place in places]
                requests = [
                    self._request(stage, own, node, seen[node.task_key], decoding.seed) for node in asked
                ]
                if cfg.environment.enabled:
                    groups = self._play(stage, own, decoding, requests, seen)
                else:
                    groups = sample_groups(
                        requests,
                        own.sampler,
                        self.models.tokenizer(own.role),
                        decoding,
                        weights=FixedWeights(stage.weights),
                        concurrency=cfg.rollout.concurrency,
                    )
                for place, group in zip(places, groups, strict=True):
                    found[place] += group
        return [item for node in found for item in node]

    def _play(
        self,
        stage: Stage,
        own: _AgentSampler,
        decoding: Decoding,
        requests: Sequence[GroupRequest],
        tasks: Mapping[TaskKey, Task],
    ) -> list[list[Trajectory]]:
        assert own.sampler and stage.weights is not None
        cfg, tokenizer = self.cfg, self.models.tokenizer(own.role)
        # Every evaluation poses the same problems.
        occasion = "eval" if stage.evaluates else self.tasks.epochs_before + stage.epoch
        return play_groups(
            [
                with_episodes(each, tasks[each.node.task_key], derive_seed(cfg.seed, occasion))
                for each in requests
            ],
            EpisodeRules(cfg.environment, own.agent.model, decoding, tokenizer, cfg.reward.correct_at),
            self.environments,
            own.sampler,
            weights=FixedWeights(stage.weights),
            concurrency=cfg.rollout.concurrency,
            max_error_share=cfg.reward.max_error_share,
        )

    def _request(self, stage: Stage, own: _AgentSampler, node: Node, task: Task, seed: int) -> GroupRequest:
        # An evaluation follows each of its first samples through the turns, and does not branch.
        size = 1 if stage.evaluates and stage.turn else self.cfg.group_size(stage.purpose)
        tokenizer = self.models.tokenizer(own.role)
        history = node.history(own.index)
        if history and self.cfg.feedback.whole_prompt:
            messages = [{"role": "user", "content": history[-1][1]}]
            task, history = replace(task, messages=messages, own_prompt=True), []
        stage = replace(stage, epoch=self.tasks.epochs_before + stage.epoch)
        return GroupRequest(
            node=node,
            task_id=str(task.id),
            agent=own.index,
            prompt_ids=encode_prompt(tokenizer, own.agent.model.prompt, task, history),
            seeds=[
                derive_seed(self.cfg.seed, seed, *_sample_key(stage, node, own.index, number))
                for number in range(size)
            ],
        )


def _sample_key(stage: Stage, node: Node, agent: int, number: int) -> list[int | str]:
    """Names one sample among all of a run's, to key its randomness."""
    purpose = "" if stage.evaluates else stage.purpose
    branch: list[int | str] = [purpose, node.dataset or "", agent, stage.turn, node.parent or 0]
    return [stage.epoch, node.variant or "", node.task, number, *(branch if any(branch) else [])]
