"""Reads what there is to learn from: graded trajectories, solutions and pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlx.algorithms.pairs import Pair, collect, replay
from rlx.algorithms.supervised import Solved
from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.data.task import Task
from rlx.errors import require
from rlx.models.checkpoint import Checkpoint, read_checkpoint
from rlx.models.prompts import encode_prompt, encode_reply, encode_solution
from rlx.plan import Stage
from rlx.seeds import derive_seed
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.tasks import TaskStore, as_seen_by
from rlx.trajectory import Completion, Trajectory
from rlx.tree import grouped


@dataclass(frozen=True)
class TrainingData:
    cfg: Config
    files: RunFiles
    models: ModelStore
    tasks: TaskStore

    def solved(self, agent: Agent, checkpoint: Checkpoint, tasks: Sequence[Task]) -> list[Solved]:
        tokenizer, stop = self.models.tokenizer(agent.name), self._stop_id(agent, checkpoint)
        return [
            (encode_prompt(tokenizer, agent.model.prompt, task), encode_solution(tokenizer, task, stop))
            for task in (as_seen_by(agent, self.cfg.agents(), each) for each in tasks)
        ]

    def written_pairs(self, stage: Stage) -> list[Pair]:
        """The chosen and rejected replies of the epoch's tasks."""
        (agent,) = self.cfg.agents()
        tokenizer, stop = self.models.tokenizer(agent.name), self._stop_id(agent, self._latest(stage, agent))
        pairs = []
        for task in self.tasks.for_epoch(stage):
            assert task.chosen is not None and task.rejected is not None
            prompt = encode_prompt(tokenizer, agent.model.prompt, task)
            chosen, rejected = (encode_reply(tokenizer, text, stop) for text in (task.chosen, task.rejected))
            texts = tokenizer.decode(prompt), task.chosen, task.rejected
            pairs.append(Pair.written(*texts, prompt_ids=prompt, chosen_ids=chosen, rejected_ids=rejected))
        return pairs

    def collected_pairs(self, stage: Stage) -> list[Pair]:
        """Drawn from the collections that the stage reads. They stay the same until the next collection."""
        cfg, preferences = self.cfg, self.cfg.trainer.preferences
        by_epoch = grouped((need for need in stage.needs if need.purpose), lambda need: need.epoch)
        collections = []
        for epoch, (own, *others) in by_epoch.items():
            compared = self.files.trajectories(others) if others else None
            if compared and preferences.comparator == "model":
                compared = self._in_own_tokens(stage, compared)
            collections.append(
                collect(self.files.trajectories([own]), compared, preferences, derive_seed(cfg.seed, epoch))
            )
        return replay(collections, preferences, derive_seed(cfg.seed, max(by_epoch)))

    def _in_own_tokens(self, stage: Stage, compared: Sequence[Trajectory]) -> list[Trajectory]:
        """Another model's text, as each agent would have written it."""
        stops = [self._stop_id(agent, self._latest(stage, agent)) for agent in self.cfg.agents()]

        def rewritten(item: Trajectory) -> Completion:
            tokens = encode_reply(
                self.models.tokenizer(self.cfg.agents()[item.agent].name), item.text, stops[item.agent]
            )
            reason = item.completion.stop_reason
            return Completion(tokens=tokens if reason == "stop" else tokens[:-1], stop_reason=reason)

        return [replace(item, completion=rewritten(item)) for item in compared]

    def _latest(self, stage: Stage, agent: Agent) -> Checkpoint:
        assert stage.weights is not None
        return read_checkpoint(self.models.weights(stage.weights, agent))

    def _stop_id(self, agent: Agent, checkpoint: Checkpoint) -> int:
        stop_ids = checkpoint.stop_ids(agent.decoding)
        require(
            stop_ids, f"{agent.key}decoding.stop_ids", stop_ids, "at least one token, to end written replies"
        )
        # A chat model's config may list the end of a text first, where its tokenizer names the end of a turn.
        own = self.models.tokenizer(agent.name).eos_token_id
        return int(own) if own in stop_ids else stop_ids[0]
