"""The record of one attempt to take a run to its end: the first launch, or a resume."""

import os
import time
import uuid
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from rlx.config.convert import build, read_yaml, to_yaml
from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.plan import Graph, Stage, Unit, plan
from rlx.runs.code import copy_code, describe_code
from rlx.runs.directory import Run
from rlx.runs.owner import Owner
from rlx.runs.publish import (
    AlreadyPublished,
    is_published,
    publishing,
    read_json,
    read_manifest,
    replace_text,
    write_json,
)

# Stands for every unit in the one job of an allocation.
EVERYTHING = "everything"


@dataclass(frozen=True)
class Outcome:
    state: Literal["completed", "failed", "cancelled"]
    cause: str | None = None
    stage: str | None = None
    epoch: int | None = None
    # Relative to the launch's folder.
    log: str | None = None
    # Nothing is wrong with the run, but its next jobs must be submitted from a login node.
    needs_login_node: bool = False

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
        return [cls(run, int(folder.name)) for folder in sorted(run.path.glob("launches/[0-9]*"))]

    @classmethod
    def latest(cls, run: Run) -> "Launch | None":
        return next(reversed(cls.all(run)), None)

    @classmethod
    def claim(cls, run: Run, after: "Launch | None", cfg: Config, **details: Any) -> "Launch":
        """Of several processes that saw the same last launch, one gets the next."""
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
            with publishing(launch.path) as draft:
                write_json(draft / "launch.json", record)
                (draft / "config.yaml").write_text(to_yaml(cfg), encoding="utf-8")
                (draft / "heartbeat").touch()
                (draft / "logs").mkdir()
                copy_code(draft / "code")
        except AlreadyPublished as error:
            raise RlxError(f"{run.path} is already active: another command has just launched it.") from error
        replace_text(run.path / "config.yaml", to_yaml(cfg))
        return launch

    @property
    def path(self) -> Path:
        return self.run.path / "launches" / f"{self.number:04d}"

    @cached_property
    def record(self) -> dict[str, Any]:
        return dict(read_json(self.path / "launch.json"))

    @cached_property
    def cfg(self) -> Config:
        return build(read_yaml(self.path / "config.yaml"))

    @cached_property
    def graph(self) -> Graph:
        return plan(self.cfg)

    @property
    def launcher(self) -> str:
        return str(self.record["launcher"])

    @property
    def token(self) -> str:
        """Ends the name of each of its Slurm jobs, so that the queue alone can tell which they are."""
        return str(self.record["token"])

    def pending(self) -> list[Unit]:
        return self.run.pending(self.graph)

    def log(self, job_id: str | None, rank: int = 0) -> str:
        return f"logs/{job_id or 'local'}_{rank}_log.out"

    def windows(self) -> list[dict[str, str]]:
        """For each submission so far, the job of every unit that was then in the queue."""
        return [read_json(file) for file in sorted(self.path.glob("windows/[0-9]*.json"))]

    def window_file(self, number: int) -> Path:
        return self.path / "windows" / f"{number:06d}.json"

    def job_ids(self) -> dict[str, str]:
        return {path: job for window in self.windows() for path, job in window.items()}

    def outcome(self) -> Outcome | None:
        folder = self.path / "outcome"
        return Outcome(**read_json(folder / "outcome.json")) if is_published(folder) else None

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
