"""What a stage works with. Everything heavy is loaded on first use and kept for the next stage."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.config.schema import Config
from rlx.config.sources import Source, sources
from rlx.config.team import Agent
from rlx.data.table import TaskTable
from rlx.errors import RlxError
from rlx.plan import Graph, Unit
from rlx.rewards.grader import Grader
from rlx.runs.directory import Run
from rlx.runs.fingerprint import fingerprint
from rlx.runs.publish import MANIFEST, appears, damage, publishing
from rlx.runs.timing import Clock
from rlx.world import World

if TYPE_CHECKING:
    from rlx.stages.residents import Residents


class Interrupted(Exception):
    """The stage was warned that time is running out, and has saved its progress."""


@dataclass
class Context(ExitStack):
    run: Run
    cfg: Config
    graph: Graph
    world: World = field(default_factory=World)
    # Epochs between saves of the optimiser's state: 1 unless this process lives to train the next epoch.
    state_every: int = 1
    # CPUs that this rank may keep busy; None for all that it can see.
    cpus: int | None = None
    warned: Callable[[], bool] = lambda: False
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        super().__init__()
        self.agents = self.cfg.agents()
        self.sources: dict[str, Source] = sources(self.cfg)
        self.table = cache(lambda name: TaskTable(self.run.tasks(name)))
        self.tokenizer = cache(self._load_tokenizer)
        self.pinned = cache(self._check_pinned)

    def require(self, folder: Path) -> Path:
        """Slurm starts a job whose failed parent it has forgotten, so no input is taken on trust."""
        if not appears(folder / MANIFEST, self.cfg.launcher.filesystem_wait_s):
            raise RlxError(f"The input {folder} is missing: the stage that makes it did not finish.")
        if problem := damage(folder):
            raise RlxError(f"{problem}.")
        return folder

    def require_inputs(self, unit: Unit) -> dict[str, str]:
        for source in unit.inputs:
            self.require(self.run.output(source))
        return self.run.input_ids(unit)

    @contextmanager
    def publishing(self, unit: Unit, tokens: float = 0) -> Iterator[Path]:
        """For one rank to publish the unit's output, with where it came from and how long it took."""
        with publishing(self.run.output(unit), self.require_inputs(unit)) as draft:
            yield draft
            self.clock.record(draft, [self.run.output(source) for source in unit.inputs], tokens)

    def source(self, role: str) -> Path:
        """The weights that a role starts from."""
        if not self.sources[role].is_made:
            return self.pinned(self.sources[role].key)
        self.require(self.run.path / "prepare")
        return self.run.source(self.cfg, role)

    def model(self, epoch: int, agent: Agent) -> Path:
        if epoch or self.cfg.warm_start.steps:
            return self.require(self.run.weights(epoch)) / agent.folder
        return self.source(agent.name)

    @cached_property
    def grader(self) -> Grader:
        cfg = self.cfg
        grader = Grader(
            cfg.reward,
            self.run.pins.reward_sources,
            feedback=cfg.feedback if cfg.rollout.turns > 1 else None,
            workers=cfg.reward.workers or self.cpus,
            hidden=[self.run.path.parent],
        )
        return self.enter_context(grader)

    @cached_property
    def residents(self) -> "Residents":
        from rlx.stages.residents import Residents

        self.callback((residents := Residents(self)).close)
        return residents

    def _check_pinned(self, key: str) -> Path:
        folder, digest = Path(self.run.pins.models[key]["folder"]), self.run.pins.digests.get(key)
        if not folder.is_dir():
            raise RlxError(f"The model {folder} is not visible here. It must be on a shared file system.")
        if digest and fingerprint(folder) != digest:
            raise RlxError(f"The model in {folder} has changed since the run was launched. Restore it.")
        return folder

    def _load_tokenizer(self, role: str) -> Any:
        from rlx.models.tokenizer import load_tokenizer

        with self.clock.loading():
            return load_tokenizer(self.run.path / "prepare" / "tokenizers" / role)
