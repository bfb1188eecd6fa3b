"""Asks the judge, as an expert, for the edits that are each agent's feedback."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlx.config.schema import Config
from rlx.plan import Unit
from rlx.rewards import expert
from rlx.rollout.grading import attempts_of
from rlx.runs.totals import annotated
from rlx.seeds import derive_seed
from rlx.serving.judge import Judge
from rlx.stages.batches import BatchRunner, TaskBatch
from rlx.stages.engines import InferenceEngines
from rlx.stages.tasks import TaskStore
from rlx.trajectory import Trajectory
from rlx.tree import actions_of


@dataclass(frozen=True)
class ExpertFeedbackStage:
    cfg: Config
    tasks: TaskStore
    engines: InferenceEngines
    batches: BatchRunner

    def run(self, units: Sequence[Unit]) -> None:
        judge, drivers = self.engines.judge()
        self.batches.run(units, drivers, partial(self._ask, judge))

    def _ask(self, judge: Judge | None, batch: TaskBatch) -> list[Trajectory]:
        assert judge
        cfg, stage, trajectories = self.cfg, batch.unit.stage, self.batches.inputs(batch)
        actions = [action for action in actions_of(trajectories) if action[0].feedback is not None]
        names = [agent.name for agent in cfg.agents()]
        attempts = attempts_of(actions, self.tasks.read(stage, batch.tasks), names)
        keys = [
            (stage.name, stage.epoch, item.dataset or "", item.variant or "", item.task, item.joint)
            for item, *_ in actions
        ]
        edits: list[list[str] | None] = [None] * len(actions)
        for number in range(expert.TRIES):
            left = [index for index, found in enumerate(edits) if found is None]
            questions = [expert.expert_question(attempts[index]) for index in left]
            replies = judge.ask(questions, [derive_seed(cfg.seed, *keys[index], number) for index in left])
            for index, reply in zip(left, replies, strict=True):
                edits[index] = expert.read_edits(reply or "", attempts[index], cfg.feedback)

        for action, attempt, found in zip(actions, attempts, edits, strict=True):
            counts = {"expert/asked": 1, "expert/unreadable": int(found is None)}
            grade = annotated(action[0].grade, counts=counts)
            for item, message in zip(action, found or expert.no_edits(attempt), strict=True):
                item.grade, item.feedback = grade, message
        return trajectories
