"""The one loop: run stages in order. A Slurm job walks one unit, and a resident rank walks them all.

With staleness, resident ranks may walk in two lanes: one trains while the other samples and grades. They meet
only in the run directory, as jobs do.
"""

import logging
import math
from collections.abc import Callable, Sequence

from rlx.plan import Stage, Unit
from rlx.runs.manifest import MANIFEST
from rlx.runs.publish import appears
from rlx.stages.protocol import Interrupted
from rlx.stages.runner import StageRunner

log = logging.getLogger(__name__)


def walk(
    runner: StageRunner, only: Unit | None = None, announce: Callable[[Stage], None] = lambda stage: None
) -> None:
    """Raises Interrupted if it stopped early on a warning, with nothing lost."""
    background = runner.trainers.background
    try:
        _walk(runner, only, announce)
    except Exception as error:
        # A stage that fails must not cost the checkpoint before it.
        try:
            background.wait()
        except Exception as failure:
            if failure is not error:
                log.error("The last checkpoint was not written: %s", failure)
        raise
    background.wait()


def _walk(runner: StageRunner, only: Unit | None, announce: Callable[[Stage], None]) -> None:
    world, run = runner.world, runner.run
    left = world.broadcast({unit.path for unit in run.pending(runner.graph) if only in (None, unit)})
    stages = [stage for stage in runner.graph.stages if any(unit.path in left for unit in stage.units)]
    mine = [stage for stage in stages if world.lane in (None, "sample" if stage.shards else "train")]
    try:
        for index, stage in enumerate(mine):
            # Never before the first stage, so that even a short time limit makes progress.
            if index and world.any(runner.warned()):
                raise Interrupted
            units = [only] if only else stage.units
            _await_other_lane(runner, runner.awaited_scores(stage))
            if not only and runner.stops_early(before=stage):
                runner.trainers.background.wait()
                return _walk(runner, None, announce)
            _await_other_lane(runner, [read for unit in units if unit.path in left for read in unit.inputs])
            announce(stage)
            runner.clock.start(world.size, len(units))
            with runner.clock.loading():
                work = runner.stage(stage.kind)
            work.run(units)
            world.barrier()
        if world.lane == "train":
            # The run is declared complete when its first rank ends.
            _await_other_lane(runner, [unit for stage in stages for unit in stage.units if unit.path in left])
    except Interrupted:
        runner.trainers.save_state()
        raise


def _await_other_lane(runner: StageRunner, units: Sequence[Unit]) -> None:
    world, background = runner.world, runner.trainers.background

    def give_up() -> bool:
        # The other lane may be waiting for a checkpoint that will never come.
        background.check()
        return runner.warned()

    if world.lane:
        outputs = [runner.run.output(unit) for unit in units if world.leads]
        files = [folder / MANIFEST for folder in outputs if not background.is_writing(folder)]
        if world.any(not all(appears(file, math.inf, give_up) for file in files)):
            raise Interrupted
