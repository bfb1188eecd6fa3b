"""Checks every run of a sweep, and fetches its model and data, before anything is submitted."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from rlx import plugins
from rlx.config.combinations import idle_settings
from rlx.config.convert import build, flatten
from rlx.config.identity import Identity, default_name, differences, identity
from rlx.config.schema import Config
from rlx.config.secrets import exposed_secrets
from rlx.config.sources import sources
from rlx.config.user_files import UserFiles, read_user_files, with_absolute_files
from rlx.data.config import DatasetConfig
from rlx.data.table import DataSummary, export_tasks, refuse_training_on_evaluated
from rlx.errors import RlxError
from rlx.hub import is_hub_id
from rlx.launchers import slurm
from rlx.launchers.ending import is_active
from rlx.launchers.fit import check_data, check_models, check_ranks
from rlx.launchers.sbatch import adopt_sbatch_variables
from rlx.launchers.trials import (
    check_rewards,
    try_episode,
    try_methods,
    try_rewards,
    used_sets,
    uses_reward,
)
from rlx.models.source import PinnedModel, pin_model
from rlx.plan import plan
from rlx.rewards.sources import named_files
from rlx.runs.checkpoints import resume_point
from rlx.runs.directory import Pins, Run
from rlx.runs.final import final_is_whole
from rlx.runs.fingerprint import fingerprint
from rlx.runs.launch import Launch
from rlx.runs.stopping import STOPPED
from rlx.serving.config import EngineConfig
from rlx.tracking.store import choose_uri

log = logging.getLogger(__name__)
T = TypeVar("T")

MEND_REWARD = "To go on with a corrected reward or environment, use `rlx resume RUN --update-reward`."
# Not `reward.process`, since a judge's stages are part of the graph.
_MENDABLE = re.compile(r"reward(?!\.process)(s\.|[.:])|environment\.(factory|tools)\b")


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
    # Whether `pins` has a corrected reward, which the run is to take in place of its own.
    mends_reward: bool = False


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
    for key, shown in exposed_secrets(flatten(asdict(cfg))).items():
        raise RlxError(
            f"{key} holds a secret ({shown!r}), which would be saved with the run. Set a variable in "
            "launcher.env, or export it before launching, and have the job read that."
        )


@dataclass
class Preflight:
    """Remembers what it has fetched, since the runs of a sweep mostly share their model and data."""

    scratch: Path
    _done: dict[str, Any] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    def request(self, cfg: Config) -> Request:
        cfg = with_absolute_files(cfg)
        cfg.tracking.uri, cfg.engine = choose_uri(cfg.tracking.uri), _absolute_engine(cfg.engine)
        adopt_sbatch_variables(cfg.launcher)
        launcher = choose_launcher(cfg)
        files = self.user_files(cfg)
        try_methods(cfg, files.plugins)
        digests = dict(files.digests)
        # A dry run checks what is on this machine, and downloads nothing.
        downloads = not cfg.launcher.dry_run

        tasks, data, notes = None, None, []
        if downloads or not any(is_hub_id(each.path) for each in cfg.named_datasets().values() if each.path):
            tasks, data = self.export(cfg, files)
            digests |= data.digests
            notes = self._check_fit(cfg, data, tasks, files)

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
            reward_sources=files.rewards,
            plugin_sources=files.plugins,
        )
        runs_dir = Path(cfg.runs_dir).expanduser().resolve()
        cfg = replace(cfg, runs_dir=str(runs_dir), name=cfg.name or default_name(cfg, pins.identity))
        request = check_against_directory(Request(cfg, Run(runs_dir / str(cfg.name)), launcher, pins, tasks))
        if request.run.exists():
            # It keeps the tasks that it was made with, whatever today's export would give.
            self._say([*request.run.pins.data.get("notes", ()), *notes])
            return _with_kept_imports(request)
        self._say([*pins.data.get("notes", ()), *notes])
        if tasks:
            sets = used_sets(cfg, pins.data, tasks)
            self._say(self._once(try_episode, cfg, files.plugins, sets, key=(cfg.environment, sets)))
            if uses_reward(cfg):
                key = (_grading(cfg, tasks), sets, pins.models)
                self._say(self._once(try_rewards, cfg, files.rewards, sets, pins.models, key=key))
        return request

    def user_files(self, cfg: Config) -> UserFiles:
        return read_user_files(cfg)

    def export(self, cfg: Config, files: UserFiles) -> tuple[Path, DataSummary]:
        """The folder of the run's tasks, and what is in it."""
        with plugins.pinned(files.plugins):
            sets = cfg.dataset, cfg.eval.dataset, cfg.eval.datasets, cfg.datasets
            return self._once(self._export, *sets, cfg.trains, cfg.needs_questions)

    def _export(self, dataset: DatasetConfig, evaluated: Any, *rest: Any) -> tuple[Path, DataSummary]:
        folder = self.scratch / str(len(self._done))
        return folder, export_tasks(dataset, evaluated, folder, *rest)

    def _once(self, function: Callable[..., T], *arguments: Any, key: object = None) -> T:
        """`key` is what the result depends on, where that is less than the arguments."""
        call = repr((function.__name__, key or arguments))
        if call not in self._done:
            self._done[call] = function(*arguments)
        return self._done[call]

    def _check_fit(self, cfg: Config, data: DataSummary, tasks: Path, files: UserFiles) -> list[str]:
        check_data(cfg, data, tasks)
        notes = idle_settings(cfg)
        if uses_reward(cfg):
            key = _grading(cfg, tasks)
            notes += self._once(check_rewards, cfg, files.rewards, asdict(data), tasks, key=key)
        if cfg.eval.tasks == 0:
            notes.append("eval.tasks=0, so none of the evaluation tasks is asked.")
        elif cfg.eval.tasks and cfg.eval.tasks < max(
            [data.eval, *(each.count for each in data.more.values())]
        ):
            notes.append(f"eval.tasks={cfg.eval.tasks}, so an evaluation asks only that many tasks of a set.")
        if cfg.epochs and data.train < cfg.rollout.tasks:
            notes.append(
                f"rollout.tasks={cfg.rollout.tasks} is more than there are, so each epoch has them all."
            )
        if cfg.collects_pairs and (
            reuse := cfg.trainer.preferences.reuse_note(cfg.epochs, cfg.rollout.tasks)
        ):
            notes.append(reuse)
        return notes

    def _say(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                log.info("%s", note)


def _grading(cfg: Config, tasks: Path) -> object:
    """What decides how tasks are graded."""
    agents = [agent.name for agent in cfg.agents()]
    return cfg.named_rewards(), cfg.rollout.turns > 1 and cfg.feedback, agents, tasks


def _with_kept_imports(request: Request) -> Request:
    """A reward's imports are outside the identity, so they may have changed, and their folder have moved."""
    if not (kept := request.run.pins.reward_sources):
        return request
    before, texts = build(request.run.settings()).named_rewards(), dict(request.pins.reward_sources)
    for key, reward in request.cfg.named_rewards().items():
        for old, new in zip(named_files(before[key]), named_files(reward), strict=False):
            for path in plugins.imported(Path(old), kept):
                texts[str(Path(new).parent / Path(path).relative_to(Path(old).parent))] = kept[path]
    warn_of_changes(texts, MEND_REWARD)
    return replace(request, pins=replace(request.pins, reward_sources=texts))


def warn_of_changes(kept: plugins.Sources, remedy: str) -> None:
    for path in plugins.changed(kept):
        log.warning("%s has changed, and this run keeps the text that it has. %s", path, remedy)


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
    _refuse_changes(run, request.pins.identity, request.mends_reward)
    if cfg.trains:
        refuse_training_on_evaluated(run.pins.data, path)
    last = Launch.latest(run)
    if last and not cfg.launcher.dry_run and is_active(last):
        raise RlxError(
            f"{path} is already active. Follow it with `rlx status`, or stop it with `rlx cancel`."
        )
    ended = bool(
        last and (outcome := last.outcome()) and outcome.state == "completed" and final_is_whole(run)
    )
    if last and ended and (cfg.epochs <= last.cfg.epochs or (run.path / STOPPED).exists()):
        return replace(request, run=run, last=last, finished=True)
    if (trained := max(run.trained(), default=0)) > cfg.epochs:
        raise RlxError(f"{path} has trained {trained} epochs already. Set epochs to {trained} or more.")
    if run.pending(plan(cfg)):
        resume_point(run)
    return replace(request, run=run, last=last)


def _refuse_changes(run: Run, asked: Identity, mends_reward: bool) -> None:
    changed = differences(run.pins.identity, asked)
    others = [line for line in changed if not _MENDABLE.match(line)]
    if others or (changed and not mends_reward):
        raise RlxError(
            f"{run.path} was started with other settings:\n  " + "\n  ".join(others or changed) + "\n"
            "Only epochs, resources, tracking and retention may change. Give a new name to start another run."
            + ("" if others else f" {MEND_REWARD}")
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
