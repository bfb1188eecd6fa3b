"""Saves a half-done update when time is running out, and finds it again."""

import logging
from collections.abc import Callable
from pathlib import Path

from rlx.plan import Unit
from rlx.runs.manifest import read_json
from rlx.runs.publish import discard, publishing, write_json
from rlx.stages.files import RunFiles
from rlx.stages.protocol import Interrupted
from rlx.stages.trainers import Trainers, write_states, write_weights
from rlx.training.loop import StepLoop
from rlx.world import World

log = logging.getLogger(__name__)

_SNAPSHOT = "update.json"


class UpdateProgress:
    """Making one is collective."""

    def __init__(self, unit: Unit, world: World, warned: Callable[[], bool], files: RunFiles) -> None:
        self._unit, self._world, self._warned, self._files = unit, world, warned, files
        parts = world.broadcast(files.run.saved_parts(unit))
        # The folder with `weights` and `state` as an interrupted attempt left them.
        self.saved: Path | None = files.require(parts[-1]) if parts else None

    def loop(self, trainers: Trainers) -> StepLoop:
        """It goes on where the saved one was. On a warning it saves, and raises Interrupted."""

        def may_stop(loop: StepLoop) -> None:
            if self._world.any(self._warned()):
                self._save(trainers, loop)
                raise Interrupted

        return StepLoop(read_json(self.saved / _SNAPSHOT) if self.saved else None, may_stop)

    def _save(self, trainers: Trainers, loop: StepLoop) -> None:
        run, unit = self._files.run, self._unit
        target = run.progress(unit) / f"{int(self.saved.name) + 1 if self.saved else 1:06d}"
        with publishing(target, self._files.require_inputs(unit), self._world) as draft:
            write_weights(trainers, draft / "weights")
            write_states(trainers, draft / "state")
            if self._world.leads:
                write_json(draft / _SNAPSHOT, loop.snapshot())
        if self._world.leads:
            for folder in run.saved_parts(unit)[:-1]:
                discard(folder)
        log.info("Saved progress in %s.", unit.stage)
