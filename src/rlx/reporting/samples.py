"""Finds a run's stored samples, by epoch, weight version or task."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.plan import Stage
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.publish import is_published
from rlx.runs.shards import read_shard
from rlx.trajectory import Grade, Trajectory
from rlx.tree import Action, actions_of

# Each stores the trajectories of the one before, with more known about them.
_KINDS = ("sample", "grade", "judge", "advise")


@dataclass(frozen=True)
class Sample:
    """One joint action: a lone agent's completion, or one of each agent's in a team."""

    stage: Stage
    action: Action

    @property
    def first(self) -> Trajectory:
        return self.action[0]

    @property
    def grade(self) -> Grade | None:
        return self.first.grade

    @property
    def versions(self) -> list[int]:
        return sorted({version for item in self.action for version in item.versions})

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


def read_samples(found: Iterable[tuple[Stage, Path]], task_id: str | None = None) -> Iterator[Sample]:
    for stage, folder in found:
        yield from (Sample(stage, action) for action in actions_of(read_shard(folder, task_id)))


def rank(sample: Sample, worst_first: bool = False) -> tuple[bool, float]:
    """A sorting key. What has no grade comes last either way."""
    reward = sample.grade.reward if sample.grade else 0.0
    return sample.grade is None, reward if worst_first else -reward


def highlights(run: Run, tasks: int) -> dict[str, list[Sample]]:
    """A few samples by heading: the same tasks at the first and last evaluation, and training's extremes."""
    found = {}
    evaluated = sampled_epochs(run, evaluation=True)
    for epoch in sorted({*evaluated[:1], *evaluated[-1:]}):
        first_shards = [each for each in shards(run, epoch, evaluation=True) if each[1].name == "0000"]
        # A later turn replaces an earlier one.
        chains = {
            (sample.first.dataset, sample.first.task, sample.first.variant): sample
            for sample in read_samples(first_shards)
        }
        variant = next((variant for *_, variant in chains), None)
        chosen = [sample for sample in chains.values() if sample.first.variant == variant]
        found[f"Evaluation, epoch {epoch}"] = chosen[:tasks]
    for epoch in sampled_epochs(run, evaluation=False)[-1:]:
        ranked = sorted(read_samples(shards(run, epoch, evaluation=False)), key=rank)
        half = max(1, tasks // 2)
        found[f"Training, epoch {epoch}: best and worst"] = ranked[:half] + ranked[half:][-half:]
    return found


def records(sample: Sample, agents: list[str]) -> Iterator[dict[str, Any]]:
    """Plain values, with one record for each agent."""
    grade = sample.grade
    for item in sample.action:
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
            "feedback": item.feedback,
            "chunk_scores": item.chunk_scores,
            "detail": sample.detail,
        }


def caption(sample: Sample, turns: int) -> str:
    """Where a sample came from."""
    item = sample.first
    parts = [f"task {item.task_id}", f"epoch {sample.stage.epoch}"]
    if sample.versions:
        parts.append("weights " + "+".join(map(str, sample.versions)))
    if sample.stage.purpose:
        parts.append(" ".join(filter(None, (sample.purpose, item.dataset, item.variant))))
    if turns > 1:
        parts.append(f"turn {item.turn + 1}")
    after = "" if item.parent is None else f" (after {item.parent})"
    return ", ".join([*parts, f"sample {item.joint}{after}"])
