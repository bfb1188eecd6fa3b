"""Finds a run's stored samples, by epoch, weight version or task."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rlx.plan import Stage
from rlx.runs.advantages import advantage_key, read_advantages
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.manifest import is_published
from rlx.runs.shards import read_rewards, read_shard
from rlx.trajectory import Grade, Trajectory
from rlx.tree import Action, actions_of, episode_grade, episodes_of, grouped

T = TypeVar("T")
# Each stores the trajectories of the one before, with more known about them.
_KINDS = ("sample", "grade", "judge", "advise")


@dataclass(frozen=True)
class Sample:
    """One joint action: a lone agent's completion, or one of each agent's in a team. Or a whole episode."""

    stage: Stage
    action: Action
    # An episode's turns. Its `action` is the last of them.
    turns: list[Trajectory] = field(default_factory=list)

    @property
    def trajectories(self) -> list[Trajectory]:
        return self.turns or self.action

    @property
    def first(self) -> Trajectory:
        return self.action[0]

    @property
    def grade(self) -> Grade | None:
        return episode_grade(self.turns) if self.turns else self.first.grade

    @property
    def versions(self) -> list[int]:
        return sorted({version for item in self.trajectories for version in item.versions})

    @property
    def detail(self) -> dict[str, Any]:
        return dict(json.loads(self.grade.detail)) if self.grade and self.grade.detail else {}

    @property
    def purpose(self) -> str:
        """train, eval, pair or rival."""
        return self.stage.purpose or "train"


def shards(run: Run, epoch: int, evaluation: bool) -> list[tuple[Stage, Path]]:
    """The fullest copy of each shard. They are looked for on disk, since an extended run's graph changes."""
    stages = [Stage(folder.name, epoch) for folder in sorted(run.epoch(epoch).glob("[a-z]*"))]
    stages = [stage for stage in stages if stage.kind in _KINDS and stage.evaluates == evaluation]
    fullest = {}
    for stage in sorted(stages, key=lambda stage: _KINDS.index(stage.kind)):
        for folder in filter(is_published, (run.epoch(epoch) / stage.name).glob("[0-9]*")):
            fullest[stage.purpose, stage.turn, folder.name] = stage, folder
    return [fullest[key] for key in sorted(fullest)]


def sampled_epochs(run: Run, evaluation: bool) -> list[int]:
    return [epoch for epoch in run.epochs() if shards(run, epoch, evaluation)]


def epochs_drawn_by(launch: Launch, version: int, evaluation: bool) -> set[int]:
    if evaluation:
        return {version}
    stages = (stage for stage in launch.graph.stages if stage.kind == "sample" and not stage.evaluates)
    return {stage.epoch for stage in stages if stage.weights == version}


def read_samples(
    found: Iterable[tuple[Stage, Path]], task_ids: Collection[str] | None = None
) -> Iterator[Sample]:
    for stage, folder in found:
        items = read_shard(folder, task_ids)
        if items and items[0].ending:
            yield from (Sample(stage, turns[-1:], turns) for turns in episodes_of(items))
        else:
            yield from (Sample(stage, action) for action in actions_of(items))


def with_advantages(launch: Launch, epoch: int, samples: Iterable[Sample]) -> Iterator[Sample]:
    stage = next((each for each in launch.graph.named("train") if each.epoch == epoch), None)
    advantages = read_advantages(launch.run, launch.cfg, stage) if stage else {}
    for sample in samples:
        for item in sample.trajectories if sample.purpose == "train" else ():
            item.advantage = advantages.get(advantage_key(item))
        yield sample


def rank(sample: Sample, worst_first: bool = False) -> tuple[bool, float]:
    """A sorting key. What has no grade comes last either way."""
    reward = sample.grade.reward if sample.grade else 0.0
    return sample.grade is None, reward if worst_first else -reward


def highlights(run: Run, count: int) -> dict[str, list[Sample]]:
    """A few samples by heading: the same tasks at the first and last evaluation, and training's extremes.

    Only their tasks' tokens are unpacked, since small jobs do this too.
    """
    found = {}
    evaluated = sampled_epochs(run, evaluation=True)
    for epoch in sorted({*evaluated[:1], *evaluated[-1:]}):
        found[f"Evaluation, epoch {epoch}"] = _first_tasks(shards(run, epoch, evaluation=True), count)
    for epoch in sampled_epochs(run, evaluation=False)[-1:]:
        stored = shards(run, epoch, evaluation=False)
        rewards = [row for _, folder in stored for row in read_rewards(folder)]
        rewards.sort(key=lambda row: (row[1] is None, -(row[1] or 0)))
        samples = read_samples(stored, {task_id for task_id, _ in _ends(rewards, count)})
        found[f"Training, epoch {epoch}: best and worst"] = _ends(sorted(samples, key=rank), count)
    return found


def _first_tasks(stored: list[tuple[Stage, Path]], count: int) -> list[Sample]:
    """One sample of each, from the last turn, in the first variant."""
    turns = [(stage, folder) for stage, folder in stored if folder.name == stored[0][1].name]
    task_ids = list(dict.fromkeys(task_id for task_id, _ in read_rewards(turns[0][1])))
    samples = list(read_samples(turns[-1:], task_ids[:count]))
    alike = [each for each in samples if each.first.variant == samples[0].first.variant]
    return [group[0] for group in grouped(alike, lambda each: each.first.task_id).values()]


def _ends(ranked: list[T], count: int) -> list[T]:
    return ranked[: count // 2] + ranked[count // 2 :][-count // 2 :]


def records(sample: Sample, agents: list[str]) -> Iterator[dict[str, Any]]:
    """Plain values, with one record for each agent, or for each turn of an episode."""
    for item in sample.trajectories:
        grade = item.grade
        yield {
            "epoch": sample.stage.epoch,
            "purpose": sample.purpose,
            "dataset": item.dataset,
            "variant": item.variant,
            "task_id": item.task_id,
            "turn": item.turn + 1,
            "sample": item.joint,
            "parent": item.parent,
            "agent": agents[item.agent],
            "versions": sorted(set(item.versions)),
            "prompt": item.prompt,
            "completion": item.text,
            "length": len(item.completion.tokens),
            "stop_reason": item.completion.stop_reason,
            **{name: getattr(grade, name, None) for name in ("reward", "correct", "verdict", "answer")},
            "components": grade.components if grade else {},
            "advantage": item.advantage,
            "feedback": item.feedback,
            "ending": item.ending,
            "chunk_scores": item.chunk_scores,
            "detail": json.loads(grade.detail) if grade and grade.detail else {},
        }


def caption(sample: Sample, turns: int) -> str:
    """Where a sample came from."""
    item = sample.first
    parts = [f"task {item.task_id}", f"epoch {sample.stage.epoch}"]
    if sample.versions:
        parts.append("weights " + "+".join(map(str, sample.versions)))
    if sample.stage.purpose or item.dataset:
        parts.append(" ".join(filter(None, (sample.purpose, item.dataset, item.variant))))
    if count := len(sample.turns):
        length = f"{count} turn{'s' * (count > 1)}"
        return ", ".join([*parts, f"episode {item.sample}", length, f"ending {item.ending}"])
    if turns > 1:
        parts.append(f"turn {item.turn + 1}")
    after = "" if item.parent is None else f" (after {item.parent})"
    return ", ".join([*parts, f"sample {item.joint}{after}"])
