"""Divides an array's shards among ranks, in batches of tasks that are saved as they finish."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx import meter
from rlx.config.schema import Config
from rlx.plan import Stage, Unit
from rlx.runs.manifest import is_published
from rlx.runs.publish import discard, publishing
from rlx.runs.shards import read_shard, write_shard
from rlx.stages.files import RunFiles
from rlx.stages.protocol import Interrupted
from rlx.stages.tasks import TaskStore
from rlx.trajectory import TaskKey, Trajectory
from rlx.tree import grouped, split_evenly
from rlx.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskBatch:
    """Tasks that one rank does in one go. A resume divides them in the same way, whatever is done."""

    unit: Unit
    tasks: Sequence[TaskKey]
    # None where it is the whole shard.
    folder: Path | None
    # The batches that it is made of, if it is several shards' at once. Only `unit.stage` then counts.
    parts: Sequence["TaskBatch"] = ()


@dataclass(frozen=True)
class BatchRunner:
    cfg: Config
    world: World
    warned: Callable[[], bool]
    files: RunFiles
    tasks: TaskStore

    def run(
        self, units: Sequence[Unit], drivers: Sequence[int], produce: Callable[[TaskBatch], list[Trajectory]]
    ) -> None:
        """Collective. Only the ranks in `drivers` call `produce`."""
        stage, world, run = units[0].stage, self.world, self.files.run
        assert stage.shards
        tables = [split_evenly(tasks, stage.shards) for tasks in self.tasks.of_stage(stage)]
        # Enough pieces to give every driver the same number, however few shards there are.
        pieces = len(drivers) // math.gcd(len(drivers), len(units))
        batches = {
            unit: self._divide(unit, [key for shards in tables for key in shards[unit.shard or 0]], pieces)
            for unit in units
        }
        unpublished = world.select(units, lambda unit: not run.published(unit))
        every_batch = [batch for own in batches.values() for batch in own]
        if self.cfg.rollout.merge_shards and stage.kind == "sample":
            every_batch = self._merge(every_batch, len(drivers))
        left = world.select(every_batch, lambda batch: not self._is_done(batch))
        mine = left[drivers.index(world.rank) :: len(drivers)] if world.rank in drivers else []
        if world.rank in drivers and stage.kind == "sample":
            meter.expect("sequences", self._sequences(stage, mine))
        while mine:
            self._run_batch(mine.pop(0), produce)
            if self.warned():
                break
        if world.any(bool(mine)):
            raise Interrupted

        for unit in world.share([unit for unit in unpublished if len(batches[unit]) > 1]):
            folders = [self.files.require(batch.folder) for batch in batches[unit] if batch.folder]
            self._publish(unit, [item for folder in folders for item in read_shard(folder)])
            discard(run.progress(unit))

    def inputs(self, batch: TaskBatch) -> list[Trajectory]:
        """The batch's trajectories, from the arrays that its unit reads."""
        if batch.parts:
            return [item for part in batch.parts for item in self.inputs(part)]
        shards = [self.files.run.output(source) for source in batch.unit.inputs if source.shard is not None]
        wanted = set(batch.tasks)
        return [item for shard in shards for item in read_shard(shard) if item.task_key in wanted]

    def _sequences(self, stage: Stage, batches: Sequence[TaskBatch]) -> int | None:
        """None where their number depends on what the model writes."""
        cfg = self.cfg
        if stage.turn or cfg.environment.enabled or (cfg.rollout.refills and not stage.purpose):
            return None
        each = len(cfg.agents()) * cfg.group_size(stage.purpose)
        return (
            sum(len(batch.tasks) for batch in batches)
            * each
            * (len(cfg.variants()) if stage.evaluates else 1)
        )

    def _most_sequences(self, stage: Stage, tasks: Sequence[TaskKey]) -> int:
        """Later turns are not read just to count them."""
        cfg = self.cfg
        each = cfg.eval.samples if stage.evaluates else cfg.group_size(stage.purpose) * cfg.joints**stage.turn
        return len(tasks) * len(cfg.agents()) * each

    def _divide(self, unit: Unit, tasks: Sequence[TaskKey], pieces: int) -> list[TaskBatch]:
        sequences = self._most_sequences(unit.stage, tasks)
        count = min(len(tasks), pieces * math.ceil(sequences / pieces / self.cfg.rollout.save_every))
        if count <= 1:
            return [TaskBatch(unit, tasks, None)]
        folder = self.files.run.progress(unit)
        return [
            TaskBatch(unit, share, folder / f"{index}-of-{count}")
            for index, share in enumerate(split_evenly(tasks, count))
        ]

    def _merge(self, batches: Sequence[TaskBatch], drivers: int) -> list[TaskBatch]:
        """As many for each driver. Rounding depends on what is sampled together, so done ones take part."""
        largest = max(1, *(self._most_sequences(batch.unit.stage, batch.tasks) for batch in batches))
        at_once = max(1, self.cfg.rollout.save_every // largest)
        count = min(len(batches), drivers * math.ceil(len(batches) / at_once / drivers))
        return [
            TaskBatch(parts[0].unit, [key for part in parts for key in part.tasks], None, parts)
            for parts in split_evenly(batches, count)
        ]

    def _is_done(self, batch: TaskBatch) -> bool:
        if batch.parts:
            return all(map(self._is_done, batch.parts))
        return self.files.run.published(batch.unit) or bool(batch.folder and is_published(batch.folder))

    def _run_batch(self, batch: TaskBatch, produce: Callable[[TaskBatch], list[Trajectory]]) -> None:
        parts = batch.parts or [batch]
        checked = [self.files.check_inputs(part.unit) for part in parts]
        trajectories = produce(batch)
        inputs = [input_ids() for input_ids in checked]
        if not batch.parts:
            return self._save(batch, inputs[0], trajectories)
        part_of = self._parts_by_task(batch)
        shares = grouped(trajectories, lambda item: part_of[item.task_key])
        for number, part in enumerate(parts):
            if not self._is_done(part):
                self._save(part, inputs[number], shares.get(number, []))

    def _parts_by_task(self, batch: TaskBatch) -> dict[TaskKey, int]:
        """Under dynamic sampling, a spare task belongs where the one that it replaces does."""
        stage = batch.unit.stage
        found = {key: number for number, part in enumerate(batch.parts) for key in part.tasks}
        if self.cfg.rollout.refills and not stage.purpose:
            for key, spare in self.tasks.successors(stage.epoch).items():
                if key in found:
                    found[spare] = found[key]
        return found

    def _save(self, batch: TaskBatch, inputs: dict[str, str], trajectories: list[Trajectory]) -> None:
        samples = batch.unit.stage.kind == "sample"
        if batch.folder:
            with publishing(batch.folder, inputs) as output:
                write_shard(output, trajectories, graded=self._holds_grades(batch.unit))
        else:
            self._publish(batch.unit, trajectories)
        where = batch.folder.relative_to(self.files.run.path) if batch.folder else batch.unit.path
        log.info("%s %d completions into %s.", "Sampled" if samples else "Judged", len(trajectories), where)

    def _publish(self, unit: Unit, trajectories: list[Trajectory]) -> None:
        samples = unit.stage.kind == "sample"
        tokens = sum(len(item.completion.tokens) for item in trajectories) if samples else 0
        with self.files.publishing(unit, tokens) as output:
            write_shard(output, trajectories, graded=self._holds_grades(unit))

    def _holds_grades(self, unit: Unit) -> bool:
        """An episode's rewards come with its steps."""
        return unit.stage.kind != "sample" or self.cfg.environment.enabled
