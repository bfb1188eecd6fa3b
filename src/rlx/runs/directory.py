"""Where things lie in a run directory."""

import shutil
import time
import uuid
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlx.config.convert import to_yaml
from rlx.config.identity import Identity
from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.config.team import LONE
from rlx.errors import RlxError
from rlx.plan import Graph, Stage, Unit
from rlx.runs.code import describe_code
from rlx.runs.owner import Owner
from rlx.runs.publish import is_published, publishing, read_json, read_manifest, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Pins:
    """What was fetched and checked before the run was submitted."""

    identity: Identity
    # Content hashes of local files, by the setting that names each.
    digests: dict[str, str]
    # Each model's folder and hub commit, by the setting that names it.
    models: dict[str, dict[str, Any]]
    data: dict[str, Any]
    # The text of the user's reward files, by path.
    reward_sources: dict[str, str]


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls(Path(path).expanduser().resolve())
        if not run.exists():
            raise RlxError(f"{path} is not a run directory: it has no run.json.")
        if (version := run.record.get("format_version")) != FORMAT_VERSION:
            raise RlxError(
                f"{path} has format version {version}, and this rlx reads version {FORMAT_VERSION}. "
                "Upgrade rlx."
            )
        return run

    @classmethod
    def create(cls, path: Path, cfg: Config, pins: Pins, tasks: Path, sweep: str, label: str = "") -> "Run":
        record = {
            "format_version": FORMAT_VERSION,
            "id": uuid.uuid4().hex,
            "created": time.time(),
            "creator": asdict(Owner.me()),
            "sweep": sweep,
            "label": label,
        }
        with publishing(path) as draft:
            (draft / "config.yaml").write_text(to_yaml(cfg), encoding="utf-8")
            write_json(draft / "run.json", record | {"code": describe_code(), "pins": asdict(pins)})
            shutil.copytree(tasks, draft / "tasks")
        return cls(path)

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @cached_property
    def record(self) -> dict[str, Any]:
        return dict(read_json(self.path / "run.json"))

    @property
    def pins(self) -> Pins:
        return Pins(**self.record["pins"])

    def adopt(self) -> None:
        """Take over from a command that made the run and never launched it, so that it shows as pending."""
        self.record["creator"] = asdict(Owner.me())
        write_json(self.path / "run.json", self.record)

    def repin(self, pins: Pins) -> None:
        self.record["pins"] = asdict(pins)
        write_json(self.path / "run.json", self.record)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def final(self) -> Path:
        return self.path / "final"

    def tasks(self, table: str) -> Path:
        return self.path / "tasks" / f"{table}.parquet"

    def output(self, unit: Unit) -> Path:
        return self.path / unit.path

    def published(self, unit: Unit) -> bool:
        return is_published(self.output(unit))

    def pending(self, graph: Graph) -> list[Unit]:
        # Epochs that have not begun cost no look at the disk, however many there are.
        begun = {0, *self.epochs()}
        return graph.pending(lambda unit: unit.stage.epoch in begun and self.published(unit))

    def input_ids(self, unit: Unit) -> dict[str, str]:
        return {source.path: read_manifest(self.output(source)).id for source in unit.inputs}

    def epoch(self, epoch: int) -> Path:
        return self.path / "epochs" / f"{epoch:04d}"

    def epochs(self) -> list[int]:
        """The epochs that have a folder."""
        return sorted(int(folder.name) for folder in self.path.glob("epochs/[0-9]*"))

    def trained(self) -> list[int]:
        return [epoch for epoch in self.epochs() if self.published(Unit(Stage("train", epoch)))]

    def weights(self, epoch: int) -> Path:
        return self.epoch(epoch) / "weights"

    def state(self, epoch: int) -> Path:
        return self.epoch(epoch) / "state"

    def reward_weights(self, epoch: int) -> Path:
        return self.epoch(epoch) / "reward_weights"

    def progress(self, unit: Unit) -> Path:
        """Holds the saved parts of a unit that is not finished."""
        return self.epoch(unit.stage.epoch) / "progress" / f"{unit.stage.name}-{unit.shard or 0:04d}"

    def saved_parts(self, unit: Unit) -> list[Path]:
        return sorted(self.progress(unit).glob("[!.]*"))

    def source(self, cfg: Config, role: str = LONE) -> Path:
        """The weights that a role starts from, before any warm start."""
        source = sources(cfg)[role]
        if source.is_made:
            return self.path / "prepare" / "models" / role
        return Path(self.pins.models[source.key]["folder"])
