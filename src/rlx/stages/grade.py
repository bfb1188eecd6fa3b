"""Joins a shard's completions into joint actions, with their rewards and feedback. Imports no torch."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlx import plugins
from rlx.config.schema import Config
from rlx.data.task import Task
from rlx.plan import Stage, Unit
from rlx.rewards.grader import Grader, check_grader_errors
from rlx.rollout.grading import attempts_of, grade_actions, grade_last_replies
from rlx.rollout.transition import Transition
from rlx.runs.metrics import TOTALS
from rlx.runs.publish import write_json
from rlx.runs.shards import read_shard, write_shard
from rlx.runs.totals import evaluation_totals
from rlx.stages.files import RunFiles
from rlx.stages.tasks import TaskStore
from rlx.trajectory import Grade, TaskKey, Trajectory
from rlx.tree import Action, continuing, episodes_of, grouped, join, next_nodes
from rlx.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GradeStage:
    cfg: Config
    world: World
    files: RunFiles
    tasks: TaskStore
    grader: Grader

    def run(self, units: Sequence[Unit]) -> None:
        left = self.world.select(units, lambda unit: not self.files.run.published(unit))
        for unit in self.world.share(left):
            self._grade_shard(unit)

    @property
    def _agents(self) -> list[str]:
        return [agent.name for agent in self.cfg.agents()]

    def _grade_shard(self, unit: Unit) -> None:
        cfg, stage = self.cfg, unit.stage
        self.files.require_inputs(unit)
        sampled, *earlier = (read_shard(self.files.run.output(source)) for source in unit.inputs)
        tasks = self.tasks.read(stage, (item.task_key for item in sampled))
        if cfg.environment.enabled:
            trajectories = self._grade_episodes(stage, sampled, tasks)
        else:
            trajectories = self._grade_actions(stage, sampled, tasks, unit)
        with self.files.publishing(unit) as output:
            write_shard(output, trajectories, graded=True)
            if stage.scores:
                every_turn = [item for turn in (*earlier, trajectories) for item in turn]
                write_json(output / TOTALS, evaluation_totals(every_turn, cfg))
        firsts = (item for item in trajectories if (item.agent, item.turn) == (0, stage.turn))
        log.info(
            "Graded %s: %s.", unit.path, dict(Counter(item.grade.verdict for item in firsts if item.grade))
        )

    def _grade_actions(
        self, stage: Stage, sampled: list[Trajectory], tasks: Mapping[TaskKey, Task], unit: Unit
    ) -> list[Trajectory]:
        cfg = self.cfg
        actions = join(sampled, "aligned" if stage.evaluates else cfg.team.joint)
        self._check_errors(actions, grade_actions(actions, tasks, self._agents, self.grader, stage.epoch))
        if stage.turn + 1 < cfg.rollout.turns:
            going_on = actions if stage.evaluates else continuing(actions, cfg.rollout.stop_above)
            self._give_feedback(going_on, tasks, unit)
        return [item for action in actions for item in action]

    def _grade_episodes(
        self, stage: Stage, turns: list[Trajectory], tasks: Mapping[TaskKey, Task]
    ) -> list[Trajectory]:
        """Their steps gave them rewards while they were sampled."""
        if self.cfg.environment.grade_last_reply:
            episodes = [episode for episode in episodes_of(turns) if episode[-1].ending != "error"]
            self._check_errors(episodes, grade_last_replies(episodes, tasks, self.grader, stage.epoch))
        return turns

    def _check_errors(self, graded: Sequence[list[Trajectory]], grades: Sequence[Grade]) -> None:
        """Each reward by itself, so that a small dataset's broken one cannot hide among the others."""
        rewards = self.cfg.rewards
        names = [each[0].dataset if each[0].dataset in rewards else None for each in graded]
        for name, own in grouped(zip(names, grades, strict=True), lambda pair: pair[0]).items():
            check_grader_errors([grade for _, grade in own], rewards[name] if name else self.cfg.reward)

    def _give_feedback(self, actions: Sequence[Action], tasks: Mapping[TaskKey, Task], unit: Unit) -> None:
        if self.cfg.asks_expert:
            # Marks them for the expert's stage.
            messages = [[""] * len(action) for action in actions]
        elif plugins.is_reference(self.cfg.feedback.mode):
            messages = self._users_messages(actions, tasks, unit)
        else:
            grades = [action[0].grade for action in actions if action[0].grade]
            messages = self.grader.feedback(attempts_of(actions, tasks, self._agents), grades)
        for action, told in zip(actions, messages, strict=True):
            for item, message in zip(action, told, strict=True):
                item.feedback = message

    def _users_messages(
        self, actions: Sequence[Action], tasks: Mapping[TaskKey, Task], unit: Unit
    ) -> list[list[str]]:
        # The turn's sample stage read the earlier turns.
        sources = [source for source in unit.inputs[0].inputs if source.shard is not None]
        earlier = [item for source in sources for item in read_shard(self.files.run.output(source))]
        paths = {
            (each.task_key, each.variant, each.parent): each.path
            for each in next_nodes(earlier, unit.stage.turn)
        }
        transition, messages = Transition(self.cfg.feedback), []
        for action in actions:
            first = action[0]
            path = paths[first.task_key, first.variant, first.parent] if first.turn else ()
            messages.append(transition.messages(tasks[first.task_key], (*path, action)))
        return messages
