"""Publishes a train stage's checkpoint, at once or from a copy in the background."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rlx.config.schema import Config
from rlx.models.saving import Snapshot, Write, carry_out
from rlx.plan import Graph, Unit
from rlx.runs.checkpoints import prune
from rlx.runs.origin import inherited_state
from rlx.runs.publish import discard, hidden_beside, publishing
from rlx.stages.files import RunFiles
from rlx.stages.trainers import Trainers, write_states, write_weights
from rlx.world import World


class _Part(NamedTuple):
    """A folder of a checkpoint."""

    target: Path
    write: Callable[[Path, Snapshot | None], None]
    inputs: dict[str, str]


@dataclass(frozen=True)
class CheckpointPublisher:
    cfg: Config
    world: World
    files: RunFiles
    graph: Graph
    snapshot: Snapshot

    def publish(
        self,
        unit: Unit,
        input_ids: Callable[[], dict[str, str]],
        trainers: Trainers,
        with_state: bool,
        write_output: Callable[[Path], None],
        tokens: float,
    ) -> None:
        """Collective. The weights, the state, and last the stage's own output, which vouches for them."""
        run, epoch, background = self.files.run, unit.stage.epoch, self.files.background
        background.wait()
        inputs = input_ids()
        parts = [_Part(run.weights(epoch), partial(write_weights, trainers), inputs)]
        parts += [_Part(run.state(epoch), partial(write_states, trainers), {})] * with_state
        # A warm start's trainers are closed, so whatever follows it reads the disk.
        later = self.cfg.checkpoint.background and epoch > 0
        if later:
            self.snapshot.clear()
            copies = [self._copy(part) for part in parts]
        else:
            copies = []
            for part in parts:
                with publishing(part.target, part.inputs, self.world) as draft:
                    part.write(draft, None)
        span = self.files.clock.span([run.output(source) for source in unit.inputs], tokens)

        def finish(world: World) -> None:
            for part, draft, writes in copies:
                with publishing(part.target, part.inputs, world, draft=draft):
                    carry_out(writes, world)
            if world.leads:
                with publishing(run.output(unit), inputs, timing=lambda: span) as draft:
                    write_output(draft)
                discard(run.progress(unit))
                if with_state:
                    discard(inherited_state(run))
                prune(run, self.cfg, self.graph)

        if later:
            background.start([*(part.target for part in parts), run.output(unit)], finish, self.world)
        else:
            finish(self.world)

    def _copy(self, part: _Part) -> tuple[_Part, Path, list[Write]]:
        """Collective. Returns it with its draft, and this rank's writes into that."""
        draft = self.world.broadcast(hidden_beside(part.target))
        part.write(draft, self.snapshot)
        return part, draft, self.snapshot.take_writes()
