"""Has the judge score every chunk of the responses that will be trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from rlx.algorithms.groups import trained
from rlx.config.schema import Config
from rlx.plan import Unit
from rlx.rewards import process
from rlx.rewards.config import RewardConfig
from rlx.runs.totals import annotated
from rlx.seeds import derive_seed
from rlx.serving.judge import Judge
from rlx.stages.batches import BatchRunner, TaskBatch
from rlx.stages.engines import InferenceEngines
from rlx.stages.model_store import ModelStore
from rlx.stages.tasks import TaskStore
from rlx.trajectory import Trajectory

# Characters to keep from the end of each reply, where its verdict is.
_KEPT = 200


@dataclass(frozen=True)
class JudgeStage:
    cfg: Config
    models: ModelStore
    tasks: TaskStore
    engines: InferenceEngines
    batches: BatchRunner

    def run(self, units: Sequence[Unit]) -> None:
        judge, drivers = self.engines.judge()
        self.batches.run(units, drivers, partial(self._judge, judge))

    def _judge(self, judge: Judge | None, batch: TaskBatch) -> list[Trajectory]:
        assert judge
        cfg, stage = self.cfg, batch.unit.stage
        trajectories, tasks = self.batches.inputs(batch), self.tasks.read(stage, batch.tasks)
        decode = partial(self.models.tokenizer(cfg.agents()[0].name).decode, skip_special_tokens=True)
        chosen = [
            (item, process.questions(tasks[item.task_key], item, decode, cfg.reward))
            for item in trained(trajectories, cfg.trainer)
        ]
        count = cfg.reward.process.verdicts
        asked = [
            (question, derive_seed(cfg.seed, "judge", stage.epoch, item.task, item.sample, chunk, number))
            for item, questions in chosen
            for chunk, question in enumerate(questions)
            for number in range(count)
        ]
        replies = iter(judge.ask([question for question, _ in asked], [seed for _, seed in asked]))
        for item, questions in chosen:
            _score(item, [list(islice(replies, count)) for _ in questions], cfg.reward)
        return trajectories


def _score(item: Trajectory, chunks: list[list[str | None]], reward: RewardConfig) -> None:
    outcome = process.outcome(item, reward)
    scores = [process.chunk_score([reply or "" for reply in replies], outcome) for replies in chunks]
    item.chunk_scores = [
        score + reward.jitter * derive_seed("jitter", item.task_id, item.text, chunk) / 2**63
        for chunk, (score, _) in enumerate(scores)
    ]
    counts = {
        "judge/verdicts": sum(map(len, chunks)),
        "judge/unreadable": sum(unreadable for _, unreadable in scores),
        "judge/unanswered": sum(replies.count(None) for replies in chunks),
    }
    endings = [[reply and reply[-_KEPT:] for reply in replies] for replies in chunks]
    item.grade = annotated(item.grade, counts=counts, judge=endings)
