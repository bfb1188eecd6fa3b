"""Tries the user's own code where the command is typed, so that its faults show before anything is queued."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlx import plugins
from rlx.config.schema import Config
from rlx.config.sources import sources as model_sources
from rlx.config.team import Agent
from rlx.config.user_files import TRAINER_PLUGINS
from rlx.data.splits import table_name
from rlx.data.table import TaskTable
from rlx.data.task import Task
from rlx.environments.trial import try_environment
from rlx.errors import RlxError
from rlx.models.config import ModelConfig
from rlx.models.prompts import encode_prompt, render_prompt
from rlx.models.tokenizer import Tokenizer, load_tokenizer
from rlx.plan import plan
from rlx.rewards.preflight import preflight as check_reward
from rlx.rewards.trial import try_reward
from rlx.rollout.transition import Transition
from rlx.sampling.strategies import try_strategy
from rlx.stages.tasks import as_seen_by

_CHECKER_SEARCH_ROWS = 200


@dataclass(frozen=True)
class TaskSet:
    """One dataset's tasks for training, or for evaluation."""

    # Among `datasets` or `eval.datasets`. It is "" for the main sets.
    name: str
    evaluates: bool
    # The key of the reward that grades it.
    reward: str
    file: Path
    rows: range

    def __iter__(self) -> Iterator[Task]:
        table = TaskTable(self.file)
        for start in range(0, len(self.rows), 1024):
            yield from table.take(self.rows[start : start + 1024])

    def spread(self, count: int) -> list[Task]:
        """From its first row to its last, since a file is often sorted by kind."""
        return TaskTable(self.file).take(spread(self.rows, count))


def spread(items: Sequence[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[number * (len(items) - 1) // max(1, count - 1)] for number in range(count)]


def _task_sets(cfg: Config, data: Mapping[str, Any], folder: Path) -> list[TaskSet]:
    """`data` is the summary of the tables in `folder`."""

    def task_set(name: str, evaluates: bool, rows: range) -> TaskSet:
        reward = f"rewards.{name}" if name in cfg.rewards else "reward"
        return TaskSet(name, evaluates, reward, folder / f"{table_name(evaluates, name)}.parquet", rows)

    training = data.get("mix") or {"": {"count": data["train"]}}
    ends = pairwise(accumulate((each["count"] for each in training.values()), initial=0))
    evaluation = {"": {"count": data["eval"]}, **data["more"]}
    return [
        *(task_set(name, False, range(*bounds)) for name, bounds in zip(training, ends, strict=True)),
        *(task_set(name, True, range(each["count"])) for name, each in evaluation.items()),
    ]


def used_sets(cfg: Config, data: Mapping[str, Any], folder: Path) -> list[TaskSet]:
    return [
        each for each in _task_sets(cfg, data, folder) if (cfg.variants() if each.evaluates else cfg.trains)
    ]


def uses_reward(cfg: Config) -> bool:
    if not cfg.environment.uses_reward:
        return False
    return any(stage.kind == "grade" for stage in plan(replace(cfg, epochs=min(cfg.epochs, 1))).stages)


def try_methods(cfg: Config, sources: plugins.Sources) -> None:
    """Calls each advantage, masking, loss and unmasking rule of the user's on made-up input."""
    with plugins.pinned(sources):
        if plugins.is_reference(cfg.feedback.mode):
            Transition(cfg.feedback)
        for agent in cfg.agents():
            try_strategy(agent.decoding, f"{agent.key}decoding")
            for name, decoding in cfg.eval_decodings(agent).items():
                try_strategy(decoding, f"eval.variants.{name}")
            trainer = cfg.team.trainer_for(agent.name, cfg.trainer)
            if any(
                plugins.is_reference(getattr(trainer, name)) or getattr(trainer, f"{name}_options")
                for name in TRAINER_PLUGINS
            ):
                # Only now, since it imports torch.
                from rlx.algorithms.trial import try_method

                try_method(trainer, agent.model.family, agent.decoding, cfg.rollout.group_size)


def try_episode(cfg: Config, sources: plugins.Sources, sets: Sequence[TaskSet]) -> list[str]:
    """Plays a step of the user's environment. Returns lines to show."""
    if not (cfg.environment.enabled and sets):
        return []
    return try_environment(cfg.environment, sources, sets[0].spread(1)[0], cfg.reward.sandbox)


def check_rewards(cfg: Config, sources: plugins.Sources, data: Mapping[str, Any], folder: Path) -> list[str]:
    """Whether each reward loads, and finds what it needs in its tasks. Returns lines to show."""
    notes, feedback = [], cfg.feedback if cfg.rollout.turns > 1 else None
    for key, reward in cfg.named_rewards().items():
        kinds, fields = set(data["kinds"]), set(data["fields"])
        if cfg.rewards:
            # The summary speaks of all sets together.
            kinds, fields = set(), {"answer", "tests"}
            for task in (
                task for each in _task_sets(cfg, data, folder) if each.reward == key for task in each
            ):
                kinds.add(task.kind)
                fields = {name for name in fields if getattr(task, name) is not None}
        notes += check_reward(reward, sources, kinds, fields, feedback)
    return notes


def try_rewards(
    cfg: Config, sources: plugins.Sources, sets: Sequence[TaskSet], models: Mapping[str, Any]
) -> list[str]:
    """Grades a few rows with each reward function. `models` has the pinned models, by key."""
    if cfg.environment.name == "trl":
        # Its rewards read the environment that an episode leaves behind.
        return []
    notes, agents = [], cfg.agents()
    for key, reward in cfg.named_rewards().items():
        own = [each for each in sets if each.reward == key]
        tasks = spread([task for each in own for task in each.spread(reward.trial_rows)], reward.trial_rows)
        if reward.trial_rows:
            # Only a few rows may have a checker of their own.
            checked = [
                task
                for each in own
                for task in each.spread(_CHECKER_SEARCH_ROWS)
                if task.tests and task.tests.checker and task not in tasks
            ]
            tasks += spread(checked, reward.trial_rows)
        names = [agent.name for agent in agents]
        try:
            notes += try_reward(reward, sources, tasks, agents=names, key=key)
        except RlxError:
            # That was with bare questions, as a tokenizer takes seconds to load. It may need the real prompt.
            last = agents[-1]
            model = models.get(model_sources(cfg)[last.name].key)
            tokenizer = load_tokenizer(model["folder"]) if model else tiny_tokenizer(last.model)
            shown = Prompts(last, agents, tokenizer).shown
            notes += try_reward(reward, sources, tasks, agents=names, shown=shown, key=key)
    return notes


@dataclass(frozen=True)
class Prompts:
    """Tasks as one agent is shown them."""

    agent: Agent
    team: Sequence[Agent]
    tokenizer: Tokenizer

    def text(self, task: Task) -> str:
        return render_prompt(self.tokenizer, self.agent.model.prompt, as_seen_by(self.agent, self.team, task))

    def ids(self, task: Task) -> list[int]:
        return encode_prompt(self.tokenizer, self.agent.model.prompt, as_seen_by(self.agent, self.team, task))

    def shown(self, task: Task) -> tuple[str, list[int]]:
        return self.text(task), self.ids(task)


def tiny_tokenizer(model: ModelConfig) -> Tokenizer:
    """That of generated weights, which has a token for each byte."""
    from rlx.models.tiny import make_tiny_model

    with TemporaryDirectory() as folder:
        make_tiny_model(replace(model, tiny=type(model.tiny)()), Path(folder), seed=0)
        return load_tokenizer(folder)
