"""How a stage reads its inputs from the run directory, and publishes its output there."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rlx.errors import RlxError
from rlx.plan import Stage, Unit
from rlx.runs.directory import Run
from rlx.runs.manifest import MANIFEST, damage
from rlx.runs.publish import appears, publishing
from rlx.runs.shards import open_shard, read_shard
from rlx.runs.timing import Clock
from rlx.stages.background import BackgroundWriter
from rlx.trajectory import Trajectory


@dataclass(frozen=True)
class RunFiles:
    run: Run
    clock: Clock
    # How long a file that another node wrote may take to appear.
    wait_s: float
    background: BackgroundWriter = field(default_factory=BackgroundWriter)

    def require(self, folder: Path) -> Path:
        """Slurm starts a job whose failed parent it has forgotten, so no input is taken on trust."""
        self.background.wait_for(folder)
        if not appears(folder / MANIFEST, self.wait_s):
            raise RlxError(f"The input {folder} is missing: the stage that makes it did not finish.")
        if problem := damage(folder):
            raise RlxError(f"{problem}.")
        return folder

    def check_inputs(self, unit: Unit) -> Callable[[], dict[str, str]]:
        """Before work on the unit, which need not wait for a checkpoint that these ranks are writing.

        Returns a function to call before publishing. It requires that checkpoint, and gives the inputs' ids.
        """
        unwritten = []
        for folder in map(self.run.output, unit.inputs):
            if self.background.is_writing(folder):
                unwritten.append(folder)
            else:
                self.require(folder)

        def input_ids() -> dict[str, str]:
            for folder in unwritten:
                self.require(folder)
            return self.run.input_ids(unit)

        return input_ids

    def require_inputs(self, unit: Unit) -> dict[str, str]:
        return self.check_inputs(unit)()

    def trajectories(self, arrays: Iterable[Stage]) -> list[Trajectory]:
        """Those of every shard of these stages."""
        return [
            item for stage in arrays for unit in stage.units for item in read_shard(self.run.output(unit))
        ]

    def lazy_trajectories(self, arrays: Iterable[Stage], *, texts: bool) -> list[Trajectory]:
        """The same, as `open_shard` gives them."""
        folders = (self.run.output(unit) for stage in arrays for unit in stage.units)
        return [item for folder in folders for item in open_shard(folder, texts=texts)]

    @contextmanager
    def publishing(self, unit: Unit, tokens: float = 0) -> Iterator[Path]:
        """For one rank to publish the unit's output, with where it came from and how long it took."""
        timing = partial(self.clock.span, [self.run.output(source) for source in unit.inputs], tokens)
        with publishing(self.run.output(unit), self.require_inputs(unit), timing=timing) as folder:
            yield folder
