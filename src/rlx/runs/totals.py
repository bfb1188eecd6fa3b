"""From graded trajectories to metrics, by way of sums, which shards can add up without being read again."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from rlx.config.schema import Config
from rlx.trajectory import Grade, Trajectory, Verdict
from rlx.tree import grouped

Sums = dict[str, float]
# Sums under these names are reported as they are.
_COUNTS = ("samples", "tasks", "verdict/", "judge/", "expert/")


def annotated(grade: Grade | None, **notes: Any) -> Grade:
    """With `notes` added to its detail. The numbers under `counts` are summed into metrics."""
    assert grade
    return replace(grade, detail=json.dumps(json.loads(grade.detail or "{}") | notes))


def training_metrics(trajectories: Sequence[Trajectory], cfg: Config) -> dict[str, float]:
    """Over all of an epoch's joint actions, and for each turn and agent."""
    totals = {"": _outcomes(trajectories) | _lengths(trajectories)} | _by_agent(trajectories, cfg, "")
    if cfg.rollout.turns > 1:
        for turn, items in grouped(trajectories, lambda item: item.turn).items():
            totals[f"turn_{turn + 1}/"] = _outcomes(items) | _lengths(items)
    return {prefix + name: value for prefix, sums in totals.items() for name, value in average(sums).items()}


def evaluation_totals(trajectories: Sequence[Trajectory], cfg: Config) -> dict[str, Sums]:
    """By the start of their metrics' names. A score is the last turn's, unless it names another."""
    found = grouped(trajectories, lambda item: (item.dataset, item.variant, item.turn))
    totals: dict[str, Sums] = {}
    for dataset in (None, *cfg.eval.datasets):
        for variant in cfg.variants():
            prefix = f"{dataset}/{variant}/" if dataset else f"{variant}/"
            turns = [found.get((dataset, variant, turn), []) for turn in range(cfg.rollout.turns)]
            sums = [_outcomes(items) | _lengths(items) | _by_task(items) for items in turns]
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
            values[name] = value / sums["tasks" if name.startswith("pass_at_") else over]
    if sums.get("_steps"):
        values["tokens_per_step"] = sums["_committed"] / sums["_steps"]
    if (tasks := sums.get("tasks", 0)) > 1:
        # Over tasks, since the samples of one task are not independent.
        variance = (sums["_accuracy_squares"] - tasks * values["accuracy"] ** 2) / (tasks - 1)
        values["accuracy_stderr"] = math.sqrt(max(variance, 0) / tasks)
    return values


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
    for items in grouped((item for item in trajectories if item.agent == 0), lambda item: item.task).values():
        count, correct = len(items), sum(item.grade.correct for item in items if item.grade)
        sums["tasks"] += 1
        sums["_accuracy_squares"] += (correct / count) ** 2
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            sums[f"pass_at_{k}"] += 1 - math.comb(count - correct, k) / math.comb(count, k)
    return dict(sums)
