"""Checks every run of a sweep, and fetches its model and data, before anything is submitted."""

import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from rlx.config.combinations import idle_settings
from rlx.config.identity import Identity, default_name, differences, identity
from rlx.config.launcher import JOB_KINDS
from rlx.config.schema import Config
from rlx.config.secrets import HIDDEN, hide
from rlx.config.sources import sources
from rlx.data.config import DatasetConfig
from rlx.data.table import DataSummary, export_tasks
from rlx.errors import RlxError
from rlx.hub import is_hub_id
from rlx.launchers import slurm
from rlx.launchers.ending import is_active
from rlx.launchers.fit import check_data, check_models, check_ranks
from rlx.launchers.sbatch import adopt_sbatch_variables
from rlx.models.source import PinnedModel, pin_model
from rlx.plan import plan
from rlx.rewards.preflight import preflight as check_reward
from rlx.rewards.sources import absolute, read_sources
from rlx.runs.checkpoints import final_is_whole, resume_point
from rlx.runs.directory import Pins, Run
from rlx.runs.fingerprint import fingerprint
from rlx.runs.launch import Launch
from rlx.serving.config import EngineConfig
from rlx.tracking.store import choose_uri

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Request:
    """A run that has passed its checks."""

    cfg: Config
    run: Run
    launcher: str
    pins: Pins
    # The exported tasks, for a run that does not exist yet.
    tasks: Path | None = None
    last: Launch | None = None
    finished: bool = False
    # The overrides that set it apart in its sweep, unless the user has named it.
    label: str = ""


def choose_launcher(cfg: Config) -> str:
    kind = cfg.launcher.kind
    if kind == "auto":
        return "slurm" if slurm.available() and not slurm.inside_job() else "local"
    if kind != "local" and not slurm.available() and not cfg.launcher.dry_run:
        raise RlxError(
            f"launcher={kind} needs Slurm, and there is no sbatch on this machine. Use launcher=local."
        )
    return kind


def check_settings(cfg: Config) -> None:
    cfg.check()
    for resources in (cfg.launcher, *(getattr(cfg.launcher, kind) for kind in JOB_KINDS)):
        for line in (*(resources.setup or []), *cfg.launcher.container):
            if HIDDEN in hide(line):
                raise RlxError(
                    f"{hide(line)!r} holds a secret, and would be saved in every job's script. "
                    "Set the variable in launcher.env, or export it before launching."
                )


@dataclass
class Preflight:
    """Remembers what it has fetched, since the runs of a sweep mostly share their model and data."""

    scratch: Path
    _done: dict[str, Any] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    def request(self, cfg: Config) -> Request:
        tracking = replace(cfg.tracking, uri=choose_uri(cfg.tracking.uri))
        cfg = replace(
            cfg, reward=absolute(cfg.reward), tracking=tracking, engine=_absolute_engine(cfg.engine)
        )
        adopt_sbatch_variables(cfg.launcher)
        launcher = choose_launcher(cfg)
        texts = read_sources(cfg.reward)
        digests = {"reward": hashlib.sha256("\0".join(texts.values()).encode()).hexdigest()} if texts else {}
        # A dry run checks what is on this machine, and downloads nothing.
        downloads = not cfg.launcher.dry_run

        tasks, data = None, None
        datasets = [
            dataset for dataset in (cfg.dataset, cfg.eval.dataset, *cfg.eval.datasets.values()) if dataset
        ]
        if downloads or not any(dataset.path and is_hub_id(dataset.path) for dataset in datasets):
            tasks, data = self._once(self._export, cfg.dataset, cfg.eval.dataset, cfg.eval.datasets)
            digests |= data.digests
            self._check_fit(cfg, data, tasks, texts)

        models: dict[str, PinnedModel] = {}
        for source in sources(cfg).values():
            if source.model.path and (downloads or not is_hub_id(source.model.path)):
                model = self._once(pin_model, source.model, source.any_family)
                assert model
                models[source.key] = model
                if model.revision is None:
                    digests[source.key] = self._once(fingerprint, Path(model.folder))
        check_models(cfg, models)
        check_ranks(cfg, launcher)

        pins = Pins(
            identity=identity(cfg, digests),
            digests=digests,
            models={key: asdict(model) for key, model in models.items()},
            data=asdict(data) if data else {},
            reward_sources=texts,
        )
        runs_dir = Path(cfg.runs_dir).expanduser().resolve()
        cfg = replace(cfg, runs_dir=str(runs_dir), name=cfg.name or default_name(cfg, pins.identity))
        return check_against_directory(Request(cfg, Run(runs_dir / str(cfg.name)), launcher, pins, tasks))

    def _once(self, function: Callable[..., T], *arguments: Any) -> T:
        key = repr((function.__name__, arguments))
        if key not in self._done:
            self._done[key] = function(*arguments)
        return self._done[key]

    def _export(
        self, dataset: DatasetConfig, eval_dataset: DatasetConfig | None, more: dict[str, DatasetConfig]
    ) -> tuple[Path, DataSummary]:
        folder = self.scratch / str(len(self._done))
        return folder, export_tasks(dataset, eval_dataset, folder, more)

    def _check_fit(self, cfg: Config, data: DataSummary, tasks: Path, texts: dict[str, str]) -> None:
        check_data(cfg, data, tasks)
        notes = [*data.notes, *idle_settings(cfg)]
        if any(stage.kind == "grade" for stage in plan(replace(cfg, epochs=min(cfg.epochs, 1))).stages):
            feedback = cfg.feedback if cfg.rollout.turns > 1 else None
            notes += self._once(check_reward, cfg.reward, texts, set(data.kinds), set(data.fields), feedback)
        if cfg.epochs and data.train < cfg.rollout.tasks:
            notes.append(
                f"rollout.tasks={cfg.rollout.tasks} is more than there are, so each epoch has them all."
            )
        if cfg.collects_pairs and (
            reuse := cfg.trainer.preferences.reuse_note(cfg.epochs, cfg.rollout.tasks)
        ):
            notes.append(reuse)
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                log.info("%s", note)


def _absolute_engine(engine: EngineConfig) -> EngineConfig:
    if not engine.python or "/" not in engine.python:
        return engine
    # Not resolved: a virtual environment's interpreter is a link to another.
    return replace(engine, python=str(Path(engine.python).expanduser().absolute()))


def check_path(path: Path, launcher: str) -> None:
    # PYTHONPATH cannot hold a colon, and Slurm reads the others as patterns in a log's name.
    if unusable := re.search(":" if launcher == "local" else r"[:%\\\n]", str(path)):
        raise RlxError(f"A run cannot live in {path}, because of its {unusable[0]!r}. Choose another path.")


def check_against_directory(request: Request) -> Request:
    """Whether the run is new, finished or to be continued. Refuses what would damage it."""
    cfg, path = request.cfg, request.run.path
    check_path(path, request.launcher)
    if not request.run.exists():
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise RlxError(f"{path} exists and is not a run. Choose another name or runs_dir.")
        return request

    run = Run.open(path)
    _refuse_changes(run, request.pins.identity)
    last = Launch.latest(run)
    if last and not cfg.launcher.dry_run and is_active(last):
        raise RlxError(
            f"{path} is already active. Follow it with `rlx status`, or stop it with `rlx cancel`."
        )
    ended = bool(
        last and (outcome := last.outcome()) and outcome.state == "completed" and final_is_whole(run)
    )
    if last and ended and cfg.epochs <= last.cfg.epochs:
        return replace(request, run=run, last=last, finished=True)
    if (trained := max(run.trained(), default=0)) > cfg.epochs:
        raise RlxError(f"{path} has trained {trained} epochs already. Set epochs to {trained} or more.")
    if run.pending(plan(cfg)):
        resume_point(run)
    return replace(request, run=run, last=last)


def _refuse_changes(run: Run, asked: Identity) -> None:
    if changed := differences(run.pins.identity, asked):
        raise RlxError(
            f"{run.path} was started with other settings:\n  " + "\n  ".join(changed) + "\n"
            "Only epochs, resources, tracking and retention may change. Give a new name to start another run."
        )


def refuse_shared_directories(requests: Sequence[Request], labels: Sequence[str]) -> None:
    first: dict[Path, int] = {}
    for index, request in enumerate(requests):
        if (other := first.setdefault(request.run.path, index)) != index:
            raise RlxError(
                f"The runs [{labels[other]}] and [{labels[index]}] would share {request.run.path}. "
                "Give each its own name, such as 'name=study-${hydra:job.num}', or sweep over a setting that "
                "changes results."
            )
