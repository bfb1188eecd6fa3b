"""Takes a corrected reward or environment into a run, so that no epoch or score mixes two of them."""

import logging
import time
from dataclasses import replace

from rlx.plan import Graph, Stage, Unit
from rlx.runs.checkpoints import rewind
from rlx.runs.directory import Pins, Run
from rlx.runs.publish import discard

log = logging.getLogger(__name__)


def mend_reward(run: Run, graph: Graph, mended: Pins) -> None:
    """Call after `rewind`. Nothing may be running."""
    old = run.pins
    first = max(run.trained(), default=0) + 1
    # An update that was stopped half-way may hold the only optimiser state, so it ends as it began.
    first += bool(run.saved_parts(Unit(Stage("train", first))))
    unscored = {unit.stage.epoch for unit in run.pending(graph) if unit.stage.scores}
    begun = set(run.epochs())
    replays = _environment(old) != _environment(mended)
    for stage in (each for each in graph.stages if each.epoch in begun and _follows_reward(each, replays)):
        if stage.epoch in unscored if stage.evaluates else stage.epoch >= first:
            for unit in stage.units:
                discard(run.output(unit))
                discard(run.progress(unit))
    rewind(run, graph)
    # Last, so that after a kill the same command does all of this again.
    replaced = dict(old.plugin_sources.items() - mended.plugin_sources.items())
    change = {"epoch": first, "time": time.time(), "sources": replaced | old.reward_sources}
    run.repin(replace(mended, reward_changes=[*old.reward_changes, change]))
    log.info("%s is graded by the corrected reward from epoch %d.", run.name, first)


def _environment(pins: Pins) -> dict[str, object]:
    return {key: value for key, value in pins.identity.items() if key.startswith("environment.")}


def _follows_reward(stage: Stage, replays: bool) -> bool:
    """A later turn's prompt holds the grader's feedback, and an episode its environment's rewards."""
    return bool(stage.shards) and (stage.kind != "sample" or stage.turn > 0 or replays)
