"""Folds the last epoch's LoRA adapters into whole models, for final/."""

from collections.abc import Sequence

from rlx.plan import Unit
from rlx.stages.context import Context
from rlx.training import lora


def merge(ctx: Context, units: Sequence[Unit]) -> None:
    (unit,) = units
    if ctx.world.leads:
        with ctx.publishing(unit) as draft:
            for agent in ctx.agents:
                (draft / agent.folder).mkdir(exist_ok=True)
                lora.merge(ctx.model(unit.stage.epoch, agent), draft / agent.folder)
