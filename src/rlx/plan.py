"""A run's graph, as a pure function of its settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from rlx.config.schema import Config


@dataclass(frozen=True)
class Stage:
    """One node of the graph. Its name and epoch identify it."""

    # prepare, sample, grade, train, eval_sample or eval_grade. Epoch 0's train is the warm start.
    name: str
    epoch: int
    # The array's size, or None for a stage that publishes one output.
    shards: int | None = field(default=None, compare=False)
    # The epoch whose weights this stage reads, or whose samples it scores.
    weights: int | None = field(default=None, compare=False)
    needs: tuple["Stage", ...] = field(default=(), compare=False, repr=False)

    @property
    def kind(self) -> str:
        return self.name.removeprefix("eval_")

    @property
    def evaluates(self) -> bool:
        return self.name != self.kind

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

    def unit(self, path: str) -> Unit:
        return next(unit for stage in self.stages for unit in stage.units if unit.path == path)

    def pending(self, published: Callable[[Unit], bool]) -> list[Unit]:
        """The work that is left, in order. An output that nothing is waiting for may be absent."""
        goals = [self.stages[0], *self.named("train")[-1:], *self.named("eval_grade")]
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
    return Graph(list(_stages(cfg)))


def _stages(cfg: Config) -> Iterator[Stage]:
    prepare = Stage("prepare", 0)
    yield prepare
    # What sampling needs besides the prompts: the stage that made the latest weights.
    trained: tuple[Stage, ...] = ()
    evaluates = bool(cfg.eval_decodings())

    def rollout(prefix: str, epoch: int, weights: int) -> tuple[Stage, Stage]:
        sample = Stage(f"{prefix}sample", epoch, cfg.rollout.shards, weights, needs=(prepare, *trained))
        return sample, Stage(f"{prefix}grade", epoch, cfg.rollout.shards, weights, needs=(sample,))

    for epoch in range(cfg.epochs + 1):
        if epoch > 0:
            sample, grade = rollout("", epoch, weights=epoch - 1)
            trained = (Stage("train", epoch, weights=epoch - 1, needs=(*trained, grade)),)
            yield from (sample, grade, *trained)
        elif cfg.warm_start.steps:
            trained = (Stage("train", 0, needs=(prepare,)),)
            yield from trained
        if evaluates and (epoch % cfg.eval.every == 0 or epoch == cfg.epochs):
            yield from rollout("eval_", epoch, weights=epoch)
