"""A run's graph, as a pure function of its settings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from rlx.config.schema import Config

# The purpose of the samples that candidates for pairs are compared with, as it is stored.
COMPARATOR = "rival"
# Samples are for training, unless they are for evaluation, candidates for pairs, or a comparator's.
_NAME = re.compile(r"(?:(?P<purpose>eval|pair|rival)_)?(?P<kind>\w+?)(?:_(?P<turn>\d+))?")
# Each kind of stage, and whose settings under `launcher` it takes. `advise` asks an expert for feedback.
JOBS = {
    "prepare": "prepare",
    "sample": "sample",
    "grade": "grade",
    "advise": "judge",
    "judge": "judge",
    "train": "train",
    "reward_model": "train",
    "merge": "sample",
}


@dataclass(frozen=True)
class Stage:
    """One node of the graph. Its name and epoch identify it."""

    # [PURPOSE_]KIND[_TURN], such as train, eval_sample or grade_2. Epoch 0's train is the warm start.
    name: str
    epoch: int
    # The array's size, or None for a stage that publishes one output.
    shards: int | None = field(default=None, compare=False)
    # The epoch whose weights this stage reads, or whose samples it scores.
    weights: int | None = field(default=None, compare=False)
    needs: tuple["Stage", ...] = field(default=(), compare=False, repr=False)
    # Whether it ends an evaluation, and so holds the scores.
    scores: bool = field(default=False, compare=False)

    @cached_property
    def _name_fields(self) -> dict[str, str]:
        match = _NAME.fullmatch(self.name)
        assert match
        return match.groupdict("")

    @property
    def kind(self) -> str:
        """Which work it does: one of JOBS."""
        return self._name_fields["kind"]

    @property
    def purpose(self) -> str:
        return self._name_fields["purpose"]

    @property
    def turn(self) -> int:
        """Counted from 0, though names count from 1."""
        return int(self._name_fields["turn"] or 1) - 1

    @property
    def job(self) -> str:
        """Whose settings under `launcher` it takes."""
        return JOBS[self.kind]

    @property
    def evaluates(self) -> bool:
        return self.purpose == "eval"

    @property
    def measures(self) -> bool:
        """Whether its output holds metrics."""
        return self.scores or self.kind in ("prepare", "train", "reward_model")

    @cached_property
    def units(self) -> list["Unit"]:
        return [Unit(self, shard) for shard in range(self.shards)] if self.shards else [Unit(self)]

    def __str__(self) -> str:
        return self.name if self.name == "prepare" else f"{self.name} of epoch {self.epoch}"


@dataclass(frozen=True)
class Unit:
    """The work that is published by one rename: a stage, or one shard of an array."""

    stage: Stage
    shard: int | None = None

    @property
    def path(self) -> str:
        """Where the output lies in the run directory."""
        if self.stage.name == "prepare":
            return "prepare"
        folder = f"epochs/{self.stage.epoch:04d}/{self.stage.name}"
        return folder if self.shard is None else f"{folder}/{self.shard:04d}"

    @property
    def inputs(self) -> list["Unit"]:
        return [unit for need in self.stage.needs for unit in self.reads(need)]

    def reads(self, need: Stage) -> list["Unit"]:
        """An array reads only its own shard of the array before it."""
        return [need.units[self.shard]] if need.shards and self.shard is not None else need.units


@dataclass(frozen=True)
class Graph:
    # Every stage comes after those that it needs.
    stages: list[Stage]

    def named(self, name: str) -> list[Stage]:
        return [stage for stage in self.stages if stage.name == name]

    @property
    def evaluations(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.scores]

    def unit(self, path: str) -> Unit:
        return next(unit for stage in self.stages for unit in stage.units if unit.path == path)

    def pending(self, published: Callable[[Unit], bool]) -> list[Unit]:
        """The work that is left, in order. An output may be absent once all that read it are published."""
        needed = {need for stage in self.stages for need in stage.needs}
        ends = [stage for stage in self.stages if stage not in needed]
        goals = [self.stages[0], *self.named("train")[-1:], *ends]
        # The shards of each stage that are still wanted.
        wanted = {stage: {unit.shard for unit in stage.units} for stage in goals}
        left: list[Unit] = []
        for stage in reversed(self.stages):
            shards = wanted.get(stage, ())
            units = [unit for unit in reversed(stage.units) if unit.shard in shards and not published(unit)]
            for need in stage.needs if units else ():
                wanted.setdefault(need, set()).update(
                    read.shard for unit in units for read in unit.reads(need)
                )
            left += units
        return left[::-1]


def plan(cfg: Config) -> Graph:
    def moment(stage: Stage) -> tuple[int, bool]:
        """Sampling comes straight after the training that it waits for, however stale."""
        if stage.shards and not stage.evaluates:
            return cfg.sampled_weights(stage.epoch), True
        return stage.epoch, stage.evaluates or stage.kind == "merge"

    return Graph(sorted(_Planner(cfg).stages(), key=moment))


def weights_in_reach(cfg: Config, epoch: int) -> set[int]:
    """The epochs up to `epoch` whose weights later ones may read, however far the run is extended."""
    trainer, preferences = cfg.trainer, cfg.trainer.preferences
    reach = set(range(max(0, epoch - cfg.rollout.staleness), epoch + 1))
    if (
        trainer.keeps_reference
        or trainer.method == "rlhf"
        or (trainer.method == "dpo" and preferences.reference)
    ):
        reach.add(0)
    if cfg.collects_pairs and preferences.comparator == "history" and preferences.every:
        reach |= set(range(0, epoch + 1, preferences.every)[-preferences.history :])
    return reach


class _Planner:
    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.prepare = Stage("prepare", 0)
        # The stage that made each epoch's weights. Without a warm start, epoch 0 has none.
        self.trained: dict[int, tuple[Stage, ...]] = {0: ()}
        # The stages that graded each collection of pairs so far.
        self.collections: list[tuple[Stage, ...]] = []
        self.reward_model: tuple[Stage, ...] = ()

    def stages(self) -> Iterator[Stage]:
        cfg = self.cfg
        yield self.prepare
        for epoch in range(cfg.epochs + 1):
            if epoch > 0:
                yield from self._epoch(epoch)
            elif cfg.warm_start.steps:
                self.trained[0] = (Stage("train", 0, needs=(self.prepare,)),)
                yield from self.trained[0]
            if cfg.variants() and (epoch % cfg.eval.every == 0 or epoch == cfg.epochs):
                yield from self._rollout("eval_", epoch, weights=epoch)
        if cfg.trainer.lora.rank and (last := self.trained[cfg.epochs]):
            yield Stage("merge", cfg.epochs, weights=cfg.epochs, needs=last)

    def _epoch(self, epoch: int) -> Iterator[Stage]:
        cfg, every = self.cfg, self.cfg.trainer.preferences.every
        weights = cfg.sampled_weights(epoch)
        if cfg.collects_pairs and (epoch == 1 or (every and (epoch - 1) % every == 0)):
            yield from self._collection(epoch, weights)

        match cfg.trainer.method:
            case "rl" | "rlhf":
                rollout = self._rollout("", epoch, weights)
                data = _graded(rollout)
                if cfg.reward.process.enabled:
                    data = (Stage("judge", epoch, cfg.rollout.shards, weights, needs=data),)
                    rollout += data
                yield from rollout
                data += self.reward_model
            case "dpo" if cfg.collects_pairs:
                data = self._replayed()
            case "dpo" | "sft":
                data = ()
            case unknown:
                raise ValueError(f"There is no plan for trainer.method={unknown!r}.")
        needs = (*self.trained[epoch - 1], *data) or (self.prepare,)
        self.trained[epoch] = (Stage("train", epoch, weights=epoch - 1, needs=needs),)
        yield from self.trained[epoch]

    def _rollout(self, prefix: str, epoch: int, weights: int) -> list[Stage]:
        """Sample and grade, turn after turn."""
        cfg, shards = self.cfg, self.cfg.rollout.shards
        stages: list[Stage] = []
        for turn in range(1, cfg.rollout.turns + 1):
            suffix, is_last = f"_{turn}" if turn > 1 else "", turn == cfg.rollout.turns
            earlier = _graded(stages)
            needs = (self.prepare, *self.trained[weights], *earlier)
            sample = Stage(f"{prefix}sample{suffix}", epoch, shards, weights, needs)
            scores = is_last and prefix == "eval_"
            needs = (sample, *earlier) if scores else (sample,)
            grade = Stage(f"{prefix}grade{suffix}", epoch, shards, weights, needs, scores)
            stages += [sample, grade]
            if cfg.asks_expert and not is_last:
                stages.append(Stage(f"{prefix}advise{suffix}", epoch, shards, weights, (grade,)))
        return stages

    def _collection(self, epoch: int, weights: int) -> Iterator[Stage]:
        preferences = self.cfg.trainer.preferences
        stages = self._rollout("pair_", epoch, weights)
        if preferences.comparator != "none":
            back = (preferences.history - 1) * (preferences.every or 0)
            earlier = max(0, epoch - 1 - back) if back else weights
            compared = {"current": weights, "history": earlier, "model": 0}[preferences.comparator]
            stages += self._rollout(f"{COMPARATOR}_", epoch, compared)
        yield from stages
        self.collections.append(tuple(stage for stage in stages if stage.kind == "grade"))
        if self.cfg.trainer.method == "rlhf":
            needs = (*self.trained[0], *self._replayed())
            self.reward_model = (Stage("reward_model", epoch, weights=0, needs=needs),)
            yield from self.reward_model

    def _replayed(self) -> tuple[Stage, ...]:
        count = self.cfg.trainer.preferences.replayed(len(self.collections))
        return tuple(stage for collection in self.collections[-count:] for stage in collection)


def _graded(rollout: list[Stage]) -> tuple[Stage, ...]:
    """Each turn's last stage, which has its grades and any feedback."""
    return tuple({stage.turn: stage for stage in rollout}.values())
