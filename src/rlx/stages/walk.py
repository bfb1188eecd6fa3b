"""The one loop: run stages in order. A Slurm job walks one unit, and a resident rank walks them all.

With staleness, resident ranks may walk in two lanes: one trains while the other samples and grades. They meet
only in the run directory, as jobs do.
"""

import math
from collections.abc import Callable, Sequence
from importlib import import_module

from rlx.plan import Stage, Unit
from rlx.runs.publish import MANIFEST, appears
from rlx.stages.context import Context, Interrupted


def walk(
    ctx: Context, only: Unit | None = None, announce: Callable[[Stage], None] = lambda stage: None
) -> None:
    """Raises Interrupted if it stopped early on a warning, with nothing lost."""
    left = ctx.world.broadcast({unit.path for unit in ctx.run.pending(ctx.graph) if only in (None, unit)})
    stages = [stage for stage in ctx.graph.stages if any(unit.path in left for unit in stage.units)]
    mine = [stage for stage in stages if ctx.world.lane in (None, "sample" if stage.shards else "train")]
    try:
        for index, stage in enumerate(mine):
            # Never before the first stage, so that even a short time limit makes progress.
            if index and ctx.world.any(ctx.warned()):
                raise Interrupted
            units = [only] if only else stage.units
            _await_other_lane(ctx, [read for unit in units if unit.path in left for read in unit.inputs])
            announce(stage)
            ctx.clock.start(ctx.world.size, len(units))
            _work_of(ctx, stage)(ctx, units)
            ctx.world.barrier()
        if ctx.world.lane == "train":
            # The run is declared complete when its first rank ends.
            _await_other_lane(ctx, [unit for stage in stages for unit in stage.units if unit.path in left])
    except Interrupted:
        ctx.residents.save_state()
        raise


def _await_other_lane(ctx: Context, units: Sequence[Unit]) -> None:
    if ctx.world.lane:
        files = [ctx.run.output(unit) / MANIFEST for unit in units if ctx.world.leads]
        if ctx.world.any(not all(appears(file, math.inf, give_up=ctx.warned) for file in files)):
            raise Interrupted


def _work_of(ctx: Context, stage: Stage) -> Callable[[Context, Sequence[Unit]], None]:
    # Imported only when needed, so that a grade job never loads torch.
    with ctx.clock.loading():
        return getattr(import_module(f"rlx.stages.{stage.kind}"), stage.kind)
