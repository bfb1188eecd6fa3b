"""From settings and rows to groups, and from their samples to graded episodes."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra

from rlx.config.compose import compose
from rlx.config.schema import Config
from rlx.controller.batch import NO_VERSION, Episode
from rlx.controller.crew import Sampled
from rlx.controller.ledger import Group
from rlx.data.columns import BadRow, brief
from rlx.data.convert import Converter
from rlx.errors import RlxError, require
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import decode, load_tokenizer
from rlx.rewards.grader import Attempt, Grader, check_grader_errors
from rlx.rewards.preflight import check_fields
from rlx.rewards.sources import absolute, read_sources
from rlx.seeds import derive_seed
from rlx.trajectory import Grade

Rows = Iterable[Mapping[str, Any]]


def read_settings(overrides: Sequence[str]) -> Config:
    require(not isinstance(overrides, str), "settings", overrides, "a list of KEY=VALUE texts")
    chooses_dataset = any(item.startswith(("dataset=", "experiment=")) for item in overrides)
    # The caller may be a Hydra app itself, and there can be only one.
    shared = GlobalHydra.instance()
    theirs, shared.hydra = shared.hydra, None
    try:
        cfg = compose([*([] if chooses_dataset else ["dataset=custom"]), *overrides])
    finally:
        GlobalHydra.instance().hydra = theirs
    for key in ("model", "reward", "decoding"):
        getattr(cfg, key).check(key)
    cfg.decoding.check_family(cfg.model.family)
    for name, least in (("tasks", 1), ("group_size", 1), ("concurrency", 1), ("staleness", 0)):
        value = getattr(cfg.rollout, name)
        require(value >= least, f"rollout.{name}", value, f"at least {least}")
    for key, asked in {
        "A team": any(cfg.team.agents.values()),
        "rollout.turns": cfg.rollout.turns > 1,
        "reward=process": cfg.reward.process.enabled,
        "model.special_tokens or model.from_autoregressive": cfg.model.adapts,
    }.items():
        if asked:
            raise RlxError(
                f"{key} needs a launched run. The controller samples one turn of one model as it is."
            )
    return cfg


class Episodes:
    def __init__(self, cfg: Config, model: Path, first_version: int) -> None:
        self._cfg = cfg
        self._tokenizer = load_tokenizer(model)
        self._converter = Converter(cfg.dataset, "dataset")
        reward = absolute(cfg.reward)
        self.grader = Grader(reward, read_sources(reward))
        # With the version, so that a resumed loop does not repeat the random numbers of its beginning.
        self._seed = derive_seed(cfg.seed, cfg.decoding.seed, first_version)
        self._rows_read = 0
        # A worker's share may be too small to tell a broken reward from bad luck.
        self._recent: deque[Grade] = deque(maxlen=cfg.rollout.tasks * cfg.rollout.group_size)

    def groups(self, rows: Rows, streamed: bool) -> list[Group]:
        groups = []
        for index, row in enumerate(rows):
            try:
                groups.append(self._group(row, self._rows_read + index, streamed))
            except BadRow as cause:
                raise RlxError(f"Row {index} of those given: {cause}") from cause
        tasks = [group.task for group in groups]
        fields = {name for name in ("answer", "tests") if all(getattr(t, name) is not None for t in tasks)}
        check_fields(self._cfg.reward, {task.kind for task in tasks}, fields)
        self._rows_read += len(groups)
        return groups

    def grade(self, groups: list[Group], sampled: Sampled) -> list[list[Episode]]:
        owners = [group for group in groups for _ in group.seeds]
        attempts = [
            Attempt(
                task=group.task,
                prompt=self._tokenizer.decode(group.prompt_ids),
                text=decode(self._tokenizer, completion),
                prompt_ids=group.prompt_ids,
                completion_ids=completion.tokens,
                truncated=completion.stop_reason == "length",
            )
            for group, (completion, _) in zip(owners, sampled, strict=True)
        ]
        grades = self.grader.grade(attempts)
        check_grader_errors([*self._recent, *grades], self._cfg.reward)
        self._recent += grades
        episodes = [
            Episode(
                task_id=str(attempt.task.id),
                prompt_ids=list(attempt.prompt_ids),
                completion=completion,
                text=attempt.text,
                versions=[NO_VERSION] * len(attempt.prompt_ids) + versions,
                reward=math.nan if grade.verdict == "grader_error" else grade.reward,
                correct=grade.correct,
                verdict=grade.verdict,
            )
            for attempt, (completion, versions), grade in zip(attempts, sampled, grades, strict=True)
        ]
        size = self._cfg.rollout.group_size
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _group(self, row: Mapping[str, Any], position: int, streamed: bool) -> Group:
        if not isinstance(row, Mapping):
            raise BadRow(f"it is {brief(row)}. Give a list of rows, each a dict from column names to values.")
        task, model = self._converter.read(dict(row), position).task, self._cfg.model
        prompt = encode_prompt(self._tokenizer, model.prompt, task)
        if len(prompt) > model.max_prompt_tokens:
            raise BadRow(
                f"its prompt has {len(prompt)} tokens. Leave it out, or raise model.max_prompt_tokens."
            )
        seeds = [derive_seed(self._seed, position, sample) for sample in range(self._cfg.rollout.group_size)]
        return Group(task, prompt, seeds, streamed)
