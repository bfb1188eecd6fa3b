"""From a caller's rows to requests for groups, and from their trajectories to graded episodes."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from rlx.config.schema import Config
from rlx.config.team import LONE
from rlx.controller.batch import NO_VERSION, Episode, Turn
from rlx.controller.pool import Sampled
from rlx.controller.staleness import RowGroup
from rlx.data.columns import BadRow, brief
from rlx.data.convert import Converter
from rlx.errors import RlxError
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import Tokenizer
from rlx.rewards.grader import Grader, check_grader_errors
from rlx.rewards.preflight import check_fields
from rlx.rewards.sources import absolute, read_sources
from rlx.rollout.episodes import with_episodes
from rlx.rollout.generation import GroupRequest
from rlx.rollout.grading import grade_actions, grade_last_replies
from rlx.rollout.scheduler import check_episode_errors
from rlx.seeds import derive_seed
from rlx.trajectory import Trajectory
from rlx.tree import Node, episode_grade, episodes_of

Rows = Iterable[Mapping[str, Any]]


class RowReader:
    def __init__(self, cfg: Config, tokenizer: Tokenizer, first_version: int) -> None:
        self._cfg, self._tokenizer = cfg, tokenizer
        self._converter = Converter(cfg.dataset, "dataset", cfg.needs_questions)
        # With the version, so that a resumed loop does not repeat the random numbers of its beginning.
        self._seed = derive_seed(cfg.seed, cfg.decoding.seed, first_version)
        self._rows_read = 0

    def groups(self, rows: Rows, streamed: bool) -> list[RowGroup]:
        groups = []
        for index, row in enumerate(rows):
            try:
                groups.append(self._group(row, self._rows_read + index, streamed))
            except BadRow as cause:
                raise RlxError(f"Row {index} of those given: {cause}") from cause
        tasks = [group.task for group in groups]
        fields = {name for name in ("answer", "tests") if all(getattr(t, name) is not None for t in tasks)}
        if self._cfg.environment.uses_reward:
            check_fields(self._cfg.reward, {task.kind for task in tasks}, fields)
        self._rows_read += len(groups)
        return groups

    def _group(self, row: Mapping[str, Any], position: int, streamed: bool) -> RowGroup:
        if not isinstance(row, Mapping):
            raise BadRow(f"it is {brief(row)}. Give a list of rows, each a dict from column names to values.")
        task, model = self._converter.read(dict(row), position).task, self._cfg.model
        prompt = encode_prompt(self._tokenizer, model.prompt, task)
        if len(prompt) > model.max_prompt_tokens:
            raise BadRow(
                f"its prompt has {len(prompt)} tokens. Leave it out, or raise model.max_prompt_tokens."
            )
        samples = range(self._cfg.rollout.group_size)
        # Derived twice, so that a seed draws what it did in earlier releases.
        seeds = [derive_seed(derive_seed(self._seed, position, sample), 0) for sample in samples]
        node = Node(dataset=None, task=position, variant=None)
        request = GroupRequest(node=node, task_id=str(task.id), prompt_ids=prompt, seeds=seeds)
        if self._cfg.environment.enabled:
            request = with_episodes(request, task, self._seed)
        return RowGroup(task, request, streamed)


class EpisodeGrader:
    def __init__(self, cfg: Config) -> None:
        self._reward = absolute(cfg.reward)
        self._grader = Grader(self._reward, read_sources(self._reward), stop_on_timeouts=True)
        self._environment = cfg.environment
        # A worker's share may be too small to tell a broken reward or environment from bad luck.
        self._recent: deque[Trajectory] = deque(maxlen=cfg.rollout.tasks * cfg.rollout.group_size)

    def grade(self, groups: list[RowGroup], sampled: Sampled) -> list[list[Episode]]:
        tasks = {group.request.node.task_key: group.task for group in groups}
        by_group = [episodes_of(turns) for turns in sampled]
        episodes = [episode for group in by_group for episode in group]
        epoch = 1 + max((version for episode in episodes for version in episode[-1].versions), default=0)
        if not self._environment.enabled:
            grade_actions(episodes, tasks, [LONE], self._grader, epoch)
        elif self._environment.grade_last_reply:
            played = [episode for episode in episodes if episode[-1].ending != "error"]
            grade_last_replies(played, tasks, self._grader, epoch)
        ends = [*self._recent, *(episode[-1] for episode in episodes)]
        check_episode_errors(
            [each for each in ends if each.ending == "error"], len(ends), self._reward.max_error_share
        )
        check_grader_errors(
            [each.grade for each in ends if each.grade and each.ending != "error"], self._reward
        )
        self._recent += ends[len(self._recent) :]
        return [list(map(_episode, group)) for group in by_group]

    def close(self) -> None:
        self._grader.close()


def _episode(turns: list[Trajectory]) -> Episode:
    last, grade = turns[-1], episode_grade(turns)
    versions: list[int] = []
    for item in turns:
        versions += [NO_VERSION] * (len(item.prompt_ids) - len(versions)) + item.versions
    return Episode(
        task_id=last.task_id,
        prompt_ids=list(last.prompt_ids),
        completion=last.completion,
        text=last.text,
        turns=[
            Turn(
                prompt_ids=list(item.prompt_ids),
                completion=item.completion,
                text=item.text,
                reward=item.grade.reward,
                observation=item.feedback,
            )
            for item in turns
            if item.grade
        ],
        versions=versions,
        reward=math.nan if grade.verdict == "grader_error" else grade.reward,
        correct=grade.correct,
        verdict=grade.verdict,
        ending=last.ending,
        components=grade.components,
    )
