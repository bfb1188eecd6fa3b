"""From graded trajectories to metrics, by way of sums, which shards can add up without being read again."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from rlx.config.schema import Config
from rlx.trajectory import EpisodeEnding, Grade, Trajectory, Verdict
from rlx.tree import episode_grade, episodes_of, grouped

Sums = dict[str, float]
# Sums under these names are reported as they are.
_COUNTS = ("samples", "tasks", "verdict/", "ending/", "judge/", "expert/")


def annotated(grade: Grade | None, **notes: Any) -> Grade:
    """With `notes` added to its detail. The numbers under `counts` are summed into metrics."""
    assert grade
    return replace(grade, detail=json.dumps(json.loads(grade.detail or "{}") | notes))


def training_metrics(trajectories: Sequence[Trajectory], cfg: Config) -> dict[str, float]:
    """Over all of an epoch's joint actions, and for each turn, agent and dataset."""
    totals = {"": _sums(trajectories)} | _by_agent(trajectories, cfg, "")
    if cfg.rollout.turns > 1:
        for turn, items in grouped(trajectories, lambda item: item.turn).items():
            totals[f"turn_{turn + 1}/"] = _sums(items)
    by_dataset = {
        f"{name or cfg.dataset.name}/": _sums(items)
        for name, items in grouped(trajectories if cfg.datasets else [], lambda item: item.dataset).items()
    }
    totals |= by_dataset
    values = {
        prefix + name: value for prefix, sums in totals.items() for name, value in average(sums).items()
    }
    # A part of one dataset's reward is not 0 in the others.
    for name in (name for name in totals[""] if by_dataset and name.startswith("components/")):
        values[name] = totals[""][name] / sum(sums["samples"] for sums in by_dataset.values() if name in sums)
    return values


def evaluation_totals(trajectories: Sequence[Trajectory], cfg: Config) -> dict[str, Sums]:
    """By the start of their metrics' names. A score is the last turn's, unless it names another."""
    # An episode is scored whole.
    found = grouped(trajectories, lambda item: (item.dataset, item.variant, 0 if item.ending else item.turn))
    totals: dict[str, Sums] = {}
    for dataset in (None, *cfg.eval_sets()):
        for variant in cfg.variants():
            prefix = f"{dataset}/{variant}/" if dataset else f"{variant}/"
            turns = [found.get((dataset, variant, turn), []) for turn in range(cfg.rollout.turns)]
            sums = [_sums(items) | _by_task(items) for items in turns]
            totals |= {prefix: sums[-1]} | _by_agent(turns[-1], cfg, prefix)
            for turn in range(len(turns)) if len(turns) > 1 else ():
                to_go = sum(later["reward"] for later in sums[turn:])
                totals[f"{prefix}turn_{turn + 1}/"] = sums[turn] | {"return": to_go}
    return totals


def average(sums: Mapping[str, float]) -> dict[str, float]:
    """Sums whose names start with an underscore serve only to work out others."""
    values = {}
    for name, value in sums.items():
        if name.startswith(_COUNTS):
            values[name] = value
        elif not name.startswith("_"):
            over = "_completions" if name in ("length", "truncated") else "samples"
            values[name] = value / max(1, sums["tasks" if name.startswith("pass_at_") else over])
    if "ending/error" in sums and (failed := sums["verdict/grader_error"]):
        # A failed episode has no return, and must not count as one of 0.
        values["reward"] = sums["reward"] / max(1, sums["samples"] - failed)
    if sums.get("_steps"):
        values["tokens_per_step"] = sums["_committed"] / sums["_steps"]
    if (tasks := sums.get("tasks", 0)) > 1:
        # Over tasks, since the samples of one task are not independent.
        variance = (sums["_accuracy_squares"] - tasks * values["accuracy"] ** 2) / (tasks - 1)
        values["accuracy_stderr"] = math.sqrt(max(variance, 0) / tasks)
    return values


def _sums(trajectories: Sequence[Trajectory]) -> Sums:
    """Lengths are those of single replies. In all else, an episode is one sample."""
    if not (trajectories and trajectories[0].ending):
        return _outcomes(trajectories) | _lengths(trajectories)
    episodes = [replace(turns[-1], grade=episode_grade(turns)) for turns in episodes_of(trajectories)]
    grades = [each.grade for each in episodes if each.grade]
    notes = (json.loads(item.grade.detail or "{}") for item in trajectories if item.grade)
    return (
        _outcomes(episodes)
        | _lengths([item for item in trajectories if item.completion.tokens])
        | {
            f"ending/{name}": sum(each.ending == name for each in episodes)
            for name in get_args(EpisodeEnding)
        }
        | {
            "reward": sum(grade.reward for grade in grades if grade.verdict != "grader_error"),
            "turns": sum(bool(item.completion.tokens) for item in trajectories),
            "episode_length": sum(len(each.prompt_ids) + len(each.completion.tokens) for each in episodes),
            "observations_cut": sum("observation_cut" in each for each in notes),
        }
    )


def _outcomes(trajectories: Sequence[Trajectory]) -> Sums:
    """Each joint action counts once."""
    sums: Sums = defaultdict(float, samples=0, reward=0, accuracy=0)
    sums |= {f"verdict/{verdict}": 0 for verdict in get_args(Verdict)}
    for grade in (item.grade for item in trajectories if item.agent == 0):
        assert grade
        sums["samples"] += 1
        sums["reward"] += grade.reward
        sums["accuracy"] += grade.correct
        sums[f"verdict/{grade.verdict}"] += 1
        detail = json.loads(grade.detail or "{}")
        for name, value in detail.get("components", {}).items():
            sums[f"components/{name}"] += value
        for name, value in detail.get("counts", {}).items():
            sums[name] += value
    return dict(sums)


def _lengths(trajectories: Sequence[Trajectory]) -> Sums:
    completions = [item.completion for item in trajectories]
    return {
        "_completions": len(completions),
        "length": sum(len(each.tokens) for each in completions),
        "truncated": sum(each.stop_reason == "length" for each in completions),
        "_committed": sum(len(each.step_map) + len(each.tail_step_map) for each in completions),
        "_steps": sum(len({*each.step_map, *each.tail_step_map}) for each in completions),
    }


def _by_agent(trajectories: Sequence[Trajectory], cfg: Config, prefix: str) -> dict[str, Sums]:
    agents = cfg.agents()
    return {
        f"{prefix}{agent.name}/": _lengths([item for item in trajectories if item.agent == index])
        for index, agent in enumerate(agents if len(agents) > 1 else [])
    }


def _by_task(trajectories: Sequence[Trajectory]) -> Sums:
    """pass@k is the chance that k of a task's samples include a correct one: for 1, 2, 4, ... and all."""
    sums: Sums = defaultdict(float)
    # Every turn of an episode has its verdict, so the first stands for it.
    firsts = (item for item in trajectories if item.agent == 0 and not (item.ending and item.turn))
    for items in grouped(firsts, lambda item: item.task).values():
        count, correct = len(items), sum(item.grade.correct for item in items if item.grade)
        sums["tasks"] += 1
        sums["_accuracy_squares"] += (correct / count) ** 2
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            sums[f"pass_at_{k}"] += 1 - math.comb(count - correct, k) / math.comb(count, k)
    return dict(sums)
