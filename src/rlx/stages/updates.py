"""Takes a stage's optimiser steps, phase after phase. On a warning it saves its progress and stops."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.plan import Unit
from rlx.runs.publish import discard, publishing, read_json, write_json
from rlx.stages.context import Context, Interrupted
from rlx.stages.residents import Learners, write_states, write_weights
from rlx.training.epoch import Progress

log = logging.getLogger(__name__)

Snapshot = dict[str, Any] | None
# From the learners, and a snapshot to resume from, to the steps of one update.
Phase = Callable[[Learners, Snapshot], Iterator[Progress]]
Metrics = dict[str, float]


def saved_progress(ctx: Context, unit: Unit) -> Path | None:
    """Collective. The folder with `weights` and `state` as an interrupted attempt left them."""
    saved = ctx.world.broadcast(ctx.run.saved_parts(unit))
    return ctx.require(saved[-1]) if saved else None


def carry_out(
    ctx: Context, unit: Unit, learners: Learners, phases: Sequence[Phase], saved: Path | None
) -> list[Metrics]:
    """Collective. Returns each phase's metrics."""
    place = read_json(saved / "update.json") if saved else {"finished": [], "snapshot": None}
    finished, resume = place["finished"], place["snapshot"]
    for phase in phases[len(finished) :]:
        for progress in phase(learners, resume):
            if progress.step < progress.steps and ctx.world.any(ctx.warned()):
                _stop(ctx, unit, learners, saved, {"finished": finished, "snapshot": progress.snapshot()})
        finished, resume = [*finished, progress.metrics], None
        if len(finished) < len(phases) and ctx.world.any(ctx.warned()):
            _stop(ctx, unit, learners, saved, {"finished": finished, "snapshot": None})
    return list(finished)


def _stop(ctx: Context, unit: Unit, learners: Learners, older: Path | None, place: Mapping[str, Any]) -> None:
    target = ctx.run.progress(unit) / f"{int(older.name) + 1 if older else 1:06d}"
    with publishing(target, ctx.run.input_ids(unit), ctx.world) as draft:
        write_weights(learners, draft / "weights")
        write_states(learners, draft / "state")
        if ctx.world.leads:
            write_json(draft / "update.json", place)
    if ctx.world.leads:
        for folder in ctx.run.saved_parts(unit)[:-1]:
            discard(folder)
    log.info("Saved progress in %s.", unit.stage)
    raise Interrupted
