"""The record of one attempt to take a run to its end: the first launch, or a resume."""

import os
import time
import uuid
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from rlx.config.convert import build, to_yaml
from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.plan import Graph, Stage, Unit, plan
from rlx.runs.code import copy_code, describe_code
from rlx.runs.directory import Run
from rlx.runs.manifest import DamagedFile, is_published, read_manifest, read_object, read_record
from rlx.runs.owner import Owner
from rlx.runs.place import numbered
from rlx.runs.publish import AlreadyPublished, publishing, replace_text, write_json
from rlx.runs.settings import read_settings
from rlx.runs.stopping import shortened

# Stands for every unit in the one job of an allocation.
EVERYTHING = "everything"
Ending = Literal["completed", "failed", "cancelled"]
_RECORDED = ("launcher", "token", "started", "owner", "inside_job", "restarts", "user", "code")


@dataclass(frozen=True)
class Outcome:
    state: Ending
    cause: str | None = None
    stage: str | None = None
    epoch: int | None = None
    # Relative to the launch's folder.
    log: str | None = None
    # Nothing is wrong with the run, but its next jobs must be submitted from a login node.
    needs_login_node: bool = False

    def __post_init__(self) -> None:
        if self.state not in get_args(Ending):
            raise ValueError(f"A launch cannot end as {self.state!r}.")

    @classmethod
    def failure(cls, cause: str, stage: Stage | None, log: str | None = None) -> "Outcome":
        return cls("failed", cause, stage.name if stage else None, stage.epoch if stage else None, log)

    def __str__(self) -> str:
        where = f" in {Stage(self.stage, self.epoch or 0)}" if self.stage else ""
        return f"{self.state}{where}" + (f": {self.cause}" if self.cause else "")


@dataclass(frozen=True)
class Launch:
    run: Run
    number: int

    @classmethod
    def all(cls, run: Run) -> list["Launch"]:
        return [cls(run, number) for number in numbered(run.path / "launches")]

    @classmethod
    def latest(cls, run: Run) -> "Launch | None":
        return next(reversed(cls.all(run)), None)

    @classmethod
    def claim(cls, run: Run, after: "Launch | None", cfg: Config, **details: Any) -> "Launch":
        """Of several processes that saw the same last launch, one gets the next."""
        run.settle()
        launch = cls(run, after.number + 1 if after else 1)
        record = details | {
            "token": uuid.uuid4().hex[:8],
            "started": time.time(),
            "owner": asdict(Owner.me()),
            "inside_job": os.environ.get("SLURM_JOB_ID"),
            "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            "user": os.getuid(),
            "code": describe_code(),
        }
        try:
            # Syncing hundreds of small files would take longer than all the rest, and a resume copies anew.
            with publishing(launch.path, last=lambda draft: copy_code(draft / "code")) as draft:
                write_json(draft / "launch.json", record)
                (draft / "config.yaml").write_text(to_yaml(cfg), encoding="utf-8")
                (draft / "heartbeat").touch()
                (draft / "logs").mkdir()
        except AlreadyPublished as error:
            raise RlxError(f"{run.path} is already active: another command has just launched it.") from error
        replace_text(run.path / "config.yaml", to_yaml(cfg))
        return launch

    @property
    def path(self) -> Path:
        return self.run.path / "launches" / f"{self.number:04d}"

    @cached_property
    def record(self) -> dict[str, Any]:
        try:
            return read_object(self.path / "launch.json", _RECORDED)
        except (DamagedFile, FileNotFoundError) as error:
            problem = error if isinstance(error, DamagedFile) else f"{error.filename} is missing."
            raise DamagedFile(
                f"{problem} Restore it. Or, once its jobs have ended, delete {self.path} and resume."
            ) from error

    @property
    def cfg(self) -> Config:
        return shortened(self.run, self._asked)

    @cached_property
    def _asked(self) -> Config:
        return build(read_settings(self.path, self.run.path if self == self.latest(self.run) else None))

    @property
    def graph(self) -> Graph:
        return self._whole_graph if (cfg := self.cfg) is self._asked else plan(cfg)

    @cached_property
    def _whole_graph(self) -> Graph:
        return plan(self._asked)

    @property
    def launcher(self) -> str:
        return str(self.record["launcher"])

    @property
    def inherited(self) -> bool:
        """Whether it came with a copy of the run's folder. Its jobs and processes are then the original's."""
        return bool(self.run.copied_from and self.number <= self.run.copied_from["launches"])

    @property
    def token(self) -> str:
        """Ends the name of each of its Slurm jobs, so that the queue alone can tell which they are."""
        # No job has this token, so nothing that is done to a copy reaches the original's jobs.
        return "inherited" if self.inherited else str(self.record["token"])

    def pending(self) -> list[Unit]:
        return self.run.pending(self.graph)

    def log(self, job_id: str | None, rank: int = 0) -> str:
        return f"logs/{job_id or 'local'}_{rank}_log.out"

    def windows(self) -> list[dict[str, str]]:
        """For each submission so far, the job of every unit that was then in the queue."""
        return [read_object(file) for file in sorted(self.path.glob("windows/[0-9]*.json"))]

    def window_file(self, number: int) -> Path:
        return self.path / "windows" / f"{number:06d}.json"

    def job_ids(self) -> dict[str, str]:
        return {path: job for window in self.windows() for path, job in window.items()}

    def outcome(self) -> Outcome | None:
        """A damaged record counts as a failure, which a resume mends."""
        try:
            return self.recorded_outcome()
        except DamagedFile as error:
            return Outcome("failed", f"{error} How the run ended is unknown, and a resume finds out.")

    def recorded_outcome(self) -> Outcome | None:
        file = self.path / "outcome" / "outcome.json"
        if not is_published(file.parent):
            return None
        if not file.exists():
            raise DamagedFile(f"{file} is missing.")
        return read_record(file, Outcome)

    @property
    def ended(self) -> float:
        """When its outcome was recorded."""
        return read_manifest(self.path / "outcome").published

    def decide(self, outcome: Outcome) -> bool:
        """Record how the launch ended. False if that was already decided."""
        try:
            with publishing(self.path / "outcome") as draft:
                write_json(draft / "outcome.json", asdict(outcome))
        except AlreadyPublished:
            return False
        return True

    @property
    def closed(self) -> Path:
        """Exists once the outcome has been acted on."""
        return self.path / "closed"

    @property
    def submitted(self) -> Path:
        """Exists once Slurm has the launch, so that it no longer depends on the command that made it."""
        return self.path / "submitted"
