"""The one loop: run stages in order. A Slurm job walks one unit, and a resident rank walks them all."""

from collections.abc import Callable, Sequence
from importlib import import_module

from rlx.plan import Stage, Unit
from rlx.stages.context import Context, Interrupted


def walk(
    ctx: Context, only: Unit | None = None, announce: Callable[[Stage], None] = lambda stage: None
) -> None:
    """Raises Interrupted if it stopped early on a warning, with nothing lost."""
    left = ctx.world.broadcast({unit.path for unit in ctx.run.pending(ctx.graph) if only in (None, unit)})
    stages = [stage for stage in ctx.graph.stages if any(unit.path in left for unit in stage.units)]
    try:
        for index, stage in enumerate(stages):
            # Never before the first stage, so that even a short time limit makes progress.
            if index and ctx.world.any(ctx.warned()):
                raise Interrupted
            announce(stage)
            _work_of(stage)(ctx, [only] if only else stage.units)
            ctx.world.barrier()
    except Interrupted:
        ctx.save_state()
        raise


def _work_of(stage: Stage) -> Callable[[Context, Sequence[Unit]], None]:
    # Imported only when needed, so that a grade job never loads torch.
    return getattr(import_module(f"rlx.stages.{stage.kind}"), stage.kind)
