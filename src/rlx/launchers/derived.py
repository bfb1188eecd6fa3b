"""Requests that start from a run's weights: forks, and later evaluations.

Both are ordinary runs, whose `model.path` is a kept epoch. Data and plug-ins are the parent's own copies,
except those that the command line names.
"""

import copy
import hashlib
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal

import pyarrow.parquet as pq

from rlx import plugins
from rlx.config.convert import build, flatten
from rlx.config.derived import compose_over, for_evaluation, key_of, within
from rlx.config.identity import affects_results
from rlx.config.schema import Config
from rlx.config.secrets import hide_override
from rlx.config.site import restore_secrets
from rlx.config.sources import JUDGE, TEACHER, VALUE, sources
from rlx.config.user_files import UserFiles, plugin_files, read_rewards, reward_digests
from rlx.data.table import DataSummary, SetSummary
from rlx.errors import RlxError
from rlx.launchers.preflight import Preflight, Request, check_settings, warn_of_changes
from rlx.launchers.start import launch_environment
from rlx.runs.directory import Run
from rlx.runs.kept import weights_of
from rlx.runs.manifest import damage, is_published
from rlx.runs.origin import EVALUATIONS, ORIGIN, Origin, epochs_before, evaluated_run, origin_of, seedless
from rlx.tracking.store import store_uri

Kind = Literal["fork", "evaluation"]
_DATA = ("dataset", "datasets", "eval.dataset", "eval.datasets")
_REWARD_FILES = re.compile(r"(reward|rewards\.[^.]+)(\.(function|plus))?")
_WEIGHTS = ("path", "revision", "architecture", "tiny", "special_tokens", "from_autoregressive", "adapted")
_TRAINING = (
    *("epochs", "name", "runs_dir", "trainer", "warm_start", "checkpoint", "tracking", "eval.every"),
    *("rollout.tasks", "rollout.group_size", "rollout.staleness"),
)


def derive(preflight: Preflight, kind: Kind, parent: Run, epoch: int, overrides: Sequence[str]) -> Request:
    if evaluated := evaluated_run(parent):
        raise RlxError(f"{parent.path} is an evaluation. Name the run that it is of, {evaluated.path}.")
    _refuse_overrides(kind, overrides)
    before = build(parent.settings())
    start = _starting_from(parent, before, epoch)
    theirs, ours = flatten(asdict(before)), flatten(asdict(start))
    start.name, start.runs_dir, start.launcher.wait = None, str(parent.path.parent), False
    restore_secrets(start)
    if kind == "fork":
        cfg = compose_over(start, overrides)
    else:
        cfg = for_evaluation(start, overrides)
        cfg.runs_dir = str(parent.path / EVALUATIONS)
        cfg.tracking.uri = store_uri(cfg.tracking.uri, parent.path.parent)
    check_settings(cfg)
    if [agent.name for agent in cfg.agents()] != [agent.name for agent in before.agents()]:
        raise RlxError(f"These settings have other agents than {parent.name}. Launch a new run for that.")
    if cfg.agents()[0].model.adapted and cfg.trainer.value.path not in (None, start.trainer.value.path):
        raise RlxError(
            "A fork of an adapted model takes no new trainer.value.path. Launch a new run for that."
        )

    inherited, now = origin_of(parent), flatten(asdict(cfg))
    replaced = {key: theirs.get(key) for key in ours if theirs.get(key, {}) != ours[key] == now.get(key)}
    origin = Origin(
        kind=kind,
        id=parent.record["id"],
        path=str(parent.path),
        epoch=epoch,
        epochs_before=epochs_before(parent) + epoch,
        changes=[hide_override(item) for item in overrides if affects_results(key_of(item))],
        state=_usable_state(parent, before, epoch, start, cfg) if kind == "fork" else [],
        replaced=replaced | (inherited.replaced if inherited else {}),
        line=_hash(seedless(parent), epoch),
    )
    own = _FromRun(**vars(preflight), parent=parent, before=before, origin=origin, typed=overrides)
    with launch_environment(cfg):
        request = own.request(cfg)
    return replace(request, pins=replace(request.pins, origin=asdict(origin)))


def _refuse_overrides(kind: Kind, overrides: Sequence[str]) -> None:
    for item in overrides:
        key = key_of(item)
        of_model = key.removeprefix("team.agents.").partition(".")[2] if within(key, "team.agents") else key
        if of_model in ("model", "preset", "experiment") or within(
            of_model, *map("model.{}".format, _WEIGHTS)
        ):
            raise RlxError(f"{hide_override(item)} would replace the run's model. Launch a new run for that.")
        if kind == "evaluation" and within(key, *_TRAINING):
            raise RlxError(
                f"{hide_override(item)} has no part in an evaluation. To train with it, use `rlx fork`."
            )


def _starting_from(parent: Run, before: Config, epoch: int) -> Config:
    cfg = copy.deepcopy(before)
    cfg.warm_start.steps = 0
    for agent in before.agents():
        model: dict[str, Any] = {"path": str(weights_of(parent, before, epoch, agent)), "revision": None}
        model |= {"adapted": True} if agent.model.adapts else {}
        if agent.folder:
            entry = cfg.team.agents.get(agent.name) or {}
            cfg.team.agents[agent.name] = entry | {"model": entry.get("model", {}) | model}
        else:
            cfg.model = replace(cfg.model, **model)
    roles = sources(before)
    if before.trainer.value.enabled and epoch:
        cfg.trainer.value.path = str(parent.weights(epoch) / VALUE)
    elif VALUE in roles:
        cfg.trainer.value.path = str(parent.source(before, VALUE))
    # Generated models are the parent's own too.
    if TEACHER in roles and not before.trainer.teacher.path:
        cfg.trainer.teacher.path = str(parent.source(before, TEACHER))
    if JUDGE in roles and not before.judge.model.path:
        cfg.judge.model.path = str(parent.source(before, JUDGE))
    return cfg


def _usable_state(parent: Run, before: Config, epoch: int, start: Config, cfg: Config) -> list[str]:
    """The folders of the epoch's optimiser state that fit the parameters which the fork trains."""
    if (
        not is_published(parent.state(epoch))
        or cfg.trainer.lora != before.trainer.lora
        or cfg.warm_start.steps
    ):
        return []
    if problem := damage(parent.state(epoch)):
        raise RlxError(f"{problem}. Restore it, or delete {parent.state(epoch)} to fork without it.")
    same_value = before.trainer.value.enabled and cfg.trainer.value.path == start.trainer.value.path
    return [agent.folder for agent in cfg.agents()] + [VALUE] * same_value


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@dataclass(kw_only=True)
class _FromRun(Preflight):
    parent: Run
    before: Config
    origin: Origin
    typed: Sequence[str]

    def _names(self, *sections: str) -> bool:
        return any(within(key, *sections) and affects_results(key) for key in map(key_of, self.typed))

    def user_files(self, cfg: Config) -> UserFiles:
        pins, had = self.parent.pins, plugin_files(self.before)
        named = any(_REWARD_FILES.fullmatch(key_of(item)) for item in self.typed)
        rewards = read_rewards(cfg) if named else pins.reward_sources
        texts = dict(pins.plugin_sources)
        for key, reference in plugin_files(cfg).items():
            if had.get(key) != reference or self._names(key, key.rstrip(".0123456789")):
                texts |= plugins.read(key, reference)
        self._once(
            warn_of_changes, rewards | texts, "Name its setting on the command line to take the new one."
        )
        digests = {key: plugins.digest(reference, texts) for key, reference in plugin_files(cfg).items()}
        label = sorted(self.origin.changes) if self.origin.kind == "evaluation" else []
        digests[ORIGIN] = _hash(self.origin.line, label)
        return UserFiles(rewards, texts, digests | reward_digests(cfg, rewards))

    def export(self, cfg: Config, files: UserFiles) -> tuple[Path, DataSummary]:
        values = self.parent.pins.data
        sets: dict[str, Any] = {
            part: {name: SetSummary(**each) for name, each in values.get(part, {}).items()}
            for part in ("more", "mix")
        }
        stored = DataSummary(**values | sets)
        if not (self._names(*_DATA) or (cfg.trains and stored.evaluated_whole)):
            tasks, data = self.parent.tasks("train").parent, stored
        else:
            tasks, data = super().export(cfg, files)
            if data.evaluated_whole and self._was_trained_on(cfg, data):
                # As for a run that trains, so that the same part is held out.
                tasks, data = super().export(replace(cfg, epochs=1), files)
        if self.origin.kind == "fork":
            return tasks, data
        notes = [note for note in data.notes if not note.startswith(("Training on", "This run trains"))]
        return self._once(self._without_training, tasks), replace(data, train=0, mix={}, notes=notes)

    def _was_trained_on(self, cfg: Config, data: DataSummary) -> bool:
        """Whether `dataset` is a file of which the parent held a part out, and trained on the rest."""
        before, digests = self.before, self.parent.pins.digests
        sets = {key: each for key, each in before.named_datasets().items() if not within(key, "eval")}
        return before.trains and any(
            each.path == cfg.dataset.path
            or digests.get(f"{key}.path", "") == data.digests.get("dataset.path")
            for key, each in sets.items()
        )

    def _without_training(self, tasks: Path) -> Path:
        """Each evaluation would otherwise copy and tokenise all the training tasks."""
        folder = Path(mkdtemp(dir=self.scratch), "tasks")
        shutil.copytree(tasks, folder, ignore=shutil.ignore_patterns("train.parquet"))
        pq.ParquetWriter(folder / "train.parquet", pq.read_schema(tasks / "train.parquet")).close()
        return folder

    def _check_fit(self, cfg: Config, data: DataSummary, tasks: Path, files: UserFiles) -> list[str]:
        if self.origin.kind == "evaluation":
            # It needs no solutions or pairs, whatever the run was trained on.
            cfg = replace(cfg, trainer=replace(cfg.trainer, method="rl"))
        return super()._check_fit(cfg, data, tasks, files)
