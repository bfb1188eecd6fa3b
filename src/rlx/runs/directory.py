"""Where things lie in a run directory."""

import hashlib
import logging
import shutil
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rlx.config.convert import to_yaml
from rlx.config.identity import Identity
from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.config.team import LONE
from rlx.errors import RlxError
from rlx.models.superseded import FINAL, OLD_FINAL, superseded
from rlx.plan import Graph, Stage, Unit
from rlx.runs.code import describe_code
from rlx.runs.fingerprint import fingerprint
from rlx.runs.manifest import DamagedFile, damage, is_published, read_manifest, read_object, verify
from rlx.runs.owner import Owner
from rlx.runs.place import Claim, numbered, original_of, place_of
from rlx.runs.publish import publishing, write_json
from rlx.runs.settings import read_settings, saved_place
from rlx.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ALONE = World()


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
    # The text of the user's other plug-ins, by path.
    plugin_sources: dict[str, str] = field(default_factory=dict)
    # Each time that a resume took corrected reward files: the first epoch that they graded, and the texts
    # before.
    reward_changes: list[dict[str, Any]] = field(default_factory=list)
    # For a fork or a later evaluation: the run and the epoch that its weights came from. See `Origin`.
    origin: dict[str, Any] | None = None


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls(Path(path).expanduser().resolve())
        if not run.exists():
            raise RlxError(f"{path} is not a run directory: it has no run.json.")
        if (version := run.record["format_version"]) != FORMAT_VERSION:
            raise RlxError(
                f"{path} has format version {version}, and this rlx reads version {FORMAT_VERSION}. "
                "Upgrade rlx."
            )
        if missing := sorted({"id", "created", "creator", "sweep", "pins"} - run.record.keys()):
            raise DamagedFile(f"{run.path / 'run.json'} is damaged: it has no {missing[0]!r}.")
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
            record["place"] = place_of(draft) | {"path": str(path)}
            write_json(draft / "run.json", record | {"code": describe_code(), "pins": asdict(pins)})
            shutil.copytree(tasks, draft / "tasks")
        return cls(path)

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @cached_property
    def record(self) -> dict[str, Any]:
        return read_object(self.path / "run.json", ["format_version"])

    @property
    def pins(self) -> Pins:
        return Pins(**self.record["pins"])

    @property
    def reward_note(self) -> str:
        epochs = dict.fromkeys(str(change["epoch"]) for change in self.pins.reward_changes)
        return f"reward corrected from epoch {' and from epoch '.join(epochs)}" if epochs else ""

    def settings(self) -> dict[str, Any]:
        """Those of the latest launch."""
        launches = numbered(self.path / "launches")
        return read_settings(self.path, launches[max(launches)] if launches else None)

    def adopt(self) -> None:
        """Take over from a command that made the run and never launched it, so that it shows as pending."""
        self._amend({"creator": asdict(Owner.me())})

    def repin(self, pins: Pins) -> None:
        self._amend({"pins": asdict(pins)})

    def _amend(self, changes: dict[str, Any]) -> None:
        self.record.update(changes)
        write_json(self.path / "run.json", read_object(self.path / "run.json") | changes)

    @cached_property
    def copied_from(self) -> dict[str, Any] | None:
        """For a copy: the original's `id` and `path`, and how many `launches` came along with the files."""
        return (self.record | self._relocation()).get("copied_from")

    def settle(self, seen_at: Iterable[Path] = ()) -> None:
        """Record where the run lies now, and give a copy an id of its own."""
        # Another command may have done so meanwhile.
        self.record.update(read_object(self.path / "run.json"))
        vars(self).pop("copied_from", None)
        if changes := self._relocation(seen_at):
            try:
                self._amend(changes)
            except OSError as error:
                # A run that cannot be written is still shown, and comes to the same id next time.
                log.debug("Cannot record where %s lies: %s", self.path, error)

    def _relocation(self, seen_at: Iterable[Path] = ()) -> dict[str, Any]:
        claim = Claim.of(self.path)
        if not (original := original_of(claim, seen_at)):
            return {} if claim.undisturbed else {"place": place_of(self.path)}
        launches = numbered(self.path / "launches")
        foreign = [number for number, folder in launches.items() if saved_place(folder) != self.path]
        return {
            # Not random, so that two commands which find the copy at once agree.
            "id": hashlib.sha256(f"{claim.id} {claim.inode} {claim.born}".encode()).hexdigest()[:32],
            "place": place_of(self.path),
            "copied_from": {"id": claim.id, "path": str(original), "launches": max(foreign, default=0)},
        }

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def final(self) -> Path:
        return self.path / FINAL

    @property
    def old_final(self) -> Path:
        return self.path / OLD_FINAL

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
        return list(numbered(self.path / "epochs"))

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
        return self.model_folder(source.key)

    @property
    def kept_models(self) -> Path:
        return self.path / "models"

    def kept_model(self, key: str) -> Path:
        """The run's own links to a model that it took from another run."""
        return self.kept_models / key

    def model_folder(self, key: str) -> Path:
        """Where the model is that the setting `key` named when the run began."""
        if is_published(self.kept_model(key)):
            return self.kept_model(key)
        folder, digest = Path(self.pins.models[key]["folder"]), self.pins.digests.get(key)
        return next((old for old in superseded(folder) if fingerprint(old) == digest), folder)

    def checked_model(self, key: str) -> Path:
        """The same, once it is seen to be there and unchanged."""
        folder, digest = self.model_folder(key), self.pins.digests.get(key)
        if folder == self.kept_model(key):
            if problem := damage(folder):
                raise DamagedFile(f"{problem}. Restore it.")
        elif not folder.is_dir():
            raise RlxError(f"The model {folder} is not visible here. It must be on a shared file system.")
        elif digest and fingerprint(folder) != digest:
            raise RlxError(f"The model in {folder} has changed since the run was launched. Restore it.")
        return folder

    def verify(self, folder: Path, world: World = _ALONE) -> None:
        """Collective. Checks every byte of the run's own weights or state, before they are loaded."""
        around = [each for each in (folder, *folder.parents) if self.path in each.parents]
        # All ranks take part or none, though one may not see the folder yet.
        if output := world.broadcast(next(filter(is_published, around), None)):
            verify(output, folder, world)
